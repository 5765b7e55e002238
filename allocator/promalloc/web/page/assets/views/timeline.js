// The coming days of each node, and the reservations.

import { ReservationActions } from "../actions.js";
import { counted, joined, number, when } from "../format.js";
import { Days, Link, Table, Toolbar, html, nodeLink, text } from "../parts.js";
import { Reserve } from "../requests.js";

const DAY = 86400;
const MAX_TICKS = 4;
const KINDS = { lease: "running", hold: "held for", reservation: "reserved for", maintenance: "maintenance" };

export function TimelineView({ data, now }) {
  const span = data.days * DAY;
  const ticks = Array.from({ length: MAX_TICKS }, (_, at) => now + (span * at) / MAX_TICKS);
  const row = ({ name, bars, more }) => html`
    <li key=${name}>
      <h2>${nodeLink(name)}</h2>
      <ul class="lanes">
        ${bars.map((bar) => html`<${Bar} bar=${bar} now=${now} span=${span} />`)}
        ${more > 0 && html`<li class="quiet">and ${number(more)} more</li>`}
      </ul>
    </li>`;
  return html`
    <${Reserve} models=${data.models} />
    <${Toolbar} data=${data} noun="busy or booked node"><${Days} choices=${[1, 3, 7, 14]} chosen=${data.days} /><//>
    ${
      data.matching > 0 &&
      html`
      <ul id="timeline" class="panel">
        <li aria-hidden="true">
          <span></span>
          <div class="ticks quiet">${ticks.map((tick, at) => html`<span>${at ? when(tick, now) : "now"}</span>`)}</div>
        </li>
        ${data.nodes.map(row)}
      </ul>`
    }
    <${Reservations} data=${data} now=${now} />`;
}

function Bar({ bar: { kind, start, end, user, job, gpus, lease }, now, span }) {
  const place = (time) => 100 * Math.min(1, Math.max(0, (time - now) / span));
  const [left, right] = [place(start), end ? place(end) : 100];
  const time = joined(
    [start > now && `from ${when(start, now)}`, end ? `until ${when(end, now)}` : "no known end"],
    " ",
  );
  const whose = html`${user && html` <b>${text(user)}</b>`}${job && html` ${text(job)}`}`;
  const label = html`${KINDS[kind]}${whose}${gpus && `, ${counted(gpus, "GPU")}`}, ${time}`;
  return html`
    <li>
      ${lease ? html`<${Link} to=${{ lease }}>${label}<//>` : label}
      <span class="span ${kind} ${end ? "" : "open-ended"}" style=${{ marginLeft: `${left}%`, width: `${right - left}%` }}></span>
    </li>`;
}

function Reservations({ data: { reservations, more_reservations: more }, now }) {
  const columns = [
    { title: "Reservation", cell: ({ reservation }) => html`<code>${reservation}</code>` },
    { title: "User", cell: ({ user }) => html`<b>${text(user)}</b>` },
    { title: "Job", cell: ({ job }) => text(job) },
    { title: "GPUs", cell: ({ gpus }) => (gpus ? number(gpus) : "none") },
    { title: "Start", cell: ({ start }) => when(start, now) },
    { title: "End", cell: ({ end }) => when(end, now) },
    {
      title: "State",
      cell: ({ start, problem }) => (problem ? `at risk: ${problem}` : start > now ? "confirmed" : "active"),
    },
    { title: "Actions", cell: (booked) => html`<${ReservationActions} booked=${booked} />` },
  ];
  return (
    reservations.length > 0 &&
    html`
    <h2>Reservations</h2>
    <${Table} label="Reservations" columns=${columns} rows=${reservations} keyOf=${(each) => each.reservation} />
    ${more > 0 && html`<p class="quiet">And ${number(more)} later ones. Filter by user to find one.</p>`}`
  );
}
