// One lease's own page: its request, its members, its use against its grant, its end and its events.

import { LeaseActions } from "../actions.js";
import { counted, ending, joined, number, percent, ranges, shortModel, size, whenAndFromNow } from "../format.js";
import { Events, Pager, Table, html, nodeLink, text, withCode } from "../parts.js";
import { gpusOf, startOf } from "./lists.js";
import { describe } from "./trouble.js";

export function LeaseView({ data, now }) {
  const { lease, problems, events } = data;
  const warning = (detail) => html`<p class="notice warning">${detail}</p>`;
  return html`
    <div class="toolbar">
      <h2 class="heading">Lease ${lease.lease} is ${lease.state}</h2>
      <${LeaseActions} lease=${lease} />
    </div>
    ${problems.map((each) => warning(html`${text(describe(each, now))} ${withCode(each.remedy)}`))}
    ${lease.warnings.filter((each) => each.kind === "reclaim").map((each) => warning(each.detail))}
    <div class="side-by-side stacking">
      ${panel("About", about(lease, now))}
      ${panel("Request, with the rules applied", Object.entries(data.request).map(requestFact))}
      ${lease.granted_at && panel("Use against the grant", use(lease, data.granted_cpus))}
    </div>
    ${data.matching > 0 && html`<div class="toolbar"><h2>${counted(data.matching, "member")}</h2><${Pager} data=${data} /></div>`}
    <${Table} label="Members" columns=${MEMBER_COLUMNS} rows=${lease.members} keyOf=${(member) => member.id} />
    ${events ? html`<${Events} title="Events" events=${events} now=${now} />` : warning("The events cannot be read now.")}`;
}

const panel = (title, facts) => html`
  <section class="panel">
    <h2>${title}</h2>
    <dl class="facts">${facts.map(([name, value]) => value && html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>
  </section>`;

const requestFact = ([name, value]) => [name, text(typeof value === "string" ? value : JSON.stringify(value))];

function about(lease, now) {
  const time = (moment) => moment && whenAndFromNow(moment, now);
  const { queue } = lease;
  const isRunning = lease.granted_at && !lease.ended_at;
  return [
    ["User", text(lease.user)],
    ["Team", text(lease.team)],
    ["Job", text(lease.job)],
    ["GPUs", gpusOf(lease)],
    ["Queued", time(lease.queued_at)],
    ["Place", queue && `${number(queue.position)} of ${number(queue.length)}`],
    ["Why it waits", queue?.blocked_by?.detail],
    ["Held for it", queue?.hold?.nodes.length > 0 && `room on ${counted(queue.hold.nodes.length, "node")}`],
    ["Starts", queue && startOf({ ...queue, starts_by: queue.hold?.starts_by }, now)],
    ["Granted", time(lease.granted_at)],
    ["End", isRunning && ending(lease, now)],
    ["Renew by", !lease.ended_at && time(lease.expires_at)],
    ["Told to leave", lease.preempt_reason],
    ["Ended", time(lease.ended_at)],
    ["Why it ended", lease.end_reason],
    ["Exit code", lease.exit_code?.toString()],
  ];
}

function use({ usage, usage_summary: summary, ended_at: endedAt }, cpus) {
  function line(name, used, granted, format) {
    if (used === null) return [name, granted > 0 && `not measured, of ${format(granted)}`];
    if (!granted) return [name, `${format(used)}, with none asked for`];
    return [
      name,
      html`${format(used)} of ${format(granted)} <meter aria-label=${name} max=${granted} value=${used} />`,
    ];
  }
  const load = (name, share) => [
    name,
    share !== null && html`${percent(share)} <meter aria-label=${name} value=${share}></meter>`,
  ];
  const present = [
    load("GPU load", usage.gpu_utilization),
    line("GPU memory", usage.vram_bytes, summary.granted_vram_bytes, size),
    line("Cores", usage.cpus, cpus, number),
    line("RAM", usage.memory_bytes, summary.granted_memory_bytes, size),
  ];
  const overall = [
    load("Mean GPU load", summary.mean_gpu_utilization),
    line("Peak GPU memory", summary.peak_vram_bytes, summary.granted_vram_bytes, size),
    line("Peak RAM", summary.peak_memory_bytes, summary.granted_memory_bytes, size),
  ];
  return endedAt ? overall : [...present, ...overall];
}

function gpuWords(gpus) {
  const indices = gpus.map(({ index }) => index).filter((index) => index !== null);
  const kinds = new Set(
    gpus.map(({ model, share }) => joined([share < 1 && percent(share), shortModel(model)], " of ")),
  );
  const missing = gpus.length > indices.length && `${gpus.length - indices.length} missing`;
  return gpus.length > 0 && `${joined([ranges(indices), missing])} (${joined([...kinds])})`;
}

const MEMBER_COLUMNS = [
  { title: "Member", cell: ({ id, state }) => joined([id, state === "lost" && "lost in a reboot"]) },
  { title: "Node", cell: ({ node }) => nodeLink(node) },
  { title: "GPUs", cell: ({ gpus }) => gpuWords(gpus) },
  { title: "Cores", cell: ({ cpus }) => cpus > 0 && number(cpus) },
  { title: "RAM", cell: ({ memory_bytes: bytes }) => bytes > 0 && size(bytes) },
];
