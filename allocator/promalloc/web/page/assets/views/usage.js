// Charts of the GPU-hours of the fleet, of each team and of each user.

import { counted, joined, number, percent } from "../format.js";
import { Days, html, text } from "../parts.js";

// Each part has the look of the GPU state that it counts.
const PARTS = [
  { field: "granted_gpu_hours", name: "granted", look: "leased" },
  { field: "hand_started_gpu_hours", name: "started by hand", look: "foreign" },
  { field: "idle_gpu_hours", name: "idle with no lease", look: "free" },
  { field: "unavailable_gpu_hours", name: "unavailable", look: "unavailable" },
];

const partsOf = (row) => PARTS.filter(({ field }) => row[field] > 0);
const sum = (row) => partsOf(row).reduce((total, { field }) => total + row[field], 0);

export function UsageView({ data }) {
  return html`
    <div class="toolbar">
      <p>GPU-hours of the last ${counted(data.days, "day")}, by the calendar in UTC</p>
      <${Days} choices=${[1, 7, 30, 365]} chosen=${data.days} />
    </div>
    <p class="choices">${PARTS.map(({ name, look }) => html`<span class="key"><span class="mark ${look}"></span>${name}</span>`)}</p>
    <${Chart} title="The whole fleet" rows=${[data.total]} nameOf=${() => "All GPUs"} />
    <div class="side-by-side stacking">
      <${Chart} title="By team" ...${data.team} nameOf=${(row) => row.team || "No team"} />
      <${Chart} title="By user" ...${data.user} nameOf=${(row) => row.user || "Unknown"} />
    </div>`;
}

function Chart({ title, rows, more, nameOf }) {
  const largest = Math.max(...rows.map(sum));
  const figures = (row) =>
    joined([
      ...partsOf(row).map(({ field, name }) => `${number(row[field])} ${name}`),
      row.utilization !== null && `mean load ${percent(row.utilization)}`,
      row.cost > 0 && `cost ${number(row.cost)}`,
    ]);
  const line = (row) => html`
    <li>
      <b>${text(nameOf(row))}</b> <span class="quiet">${figures(row)}</span>
      <div class="stack" style=${{ width: `${(100 * sum(row)) / largest}%` }}>
        ${partsOf(row).map(({ field, look }) => html`<span class=${look} style=${{ flexGrow: (100 * row[field]) / sum(row) }}></span>`)}
      </div>
    </li>`;
  return html`
    <section class="panel chart" aria-label=${title}>
      <h2>${title}</h2>
      ${largest > 0 ? html`<ul>${rows.map(line)}</ul>` : html`<p>Nothing has been counted in these days.</p>`}
      ${more > 0 && html`<p class="quiet">And ${number(more)} more: <code>promalloc usage</code> lists them all.</p>`}
    </section>`;
}
