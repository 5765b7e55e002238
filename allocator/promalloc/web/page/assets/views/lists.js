// The queue and the running leases, as lists that can be sorted.

import { LeaseActions } from "../actions.js";
import {
  counted,
  duration,
  ending,
  joined,
  leaseProblem,
  number,
  secondsOf,
  shortModel,
  whenAndFromNow,
} from "../format.js";
import { Table, Toolbar, html, leaseLink, nodeLink, tag, text } from "../parts.js";
import { state } from "../state.js";

const SAME_TIME = 120; // seconds

const keyOf = (lease) => lease.lease;

export const gpusOf = ({ gpus, models, workers }) =>
  joined([
    gpus ? joined([number(gpus), models.map(shortModel).join(", ")], " × ") : "none",
    workers > 1 && counted(workers, "worker"),
  ]);

export function startOf({ starts_by: startsBy, estimated_start: estimate }, now) {
  const isSooner = estimate && !(startsBy && secondsOf(startsBy) - secondsOf(estimate) < SAME_TIME);
  const times = [
    isSooner && `about ${whenAndFromNow(estimate, now)}`,
    startsBy && `by ${whenAndFromNow(startsBy, now)}`,
  ];
  return joined(times) || "unknown";
}

const WHO_AND_WHAT = [
  { title: "Lease", cell: ({ lease }) => leaseLink(lease) },
  {
    title: "User",
    sort: "user",
    cell: ({ user, team }) => html`<b>${text(user)}</b> <span class="quiet">${text(team)}</span>`,
  },
  { title: "Job", sort: "job", cell: ({ job }) => text(job) },
  { title: "GPUs", sort: "gpus", cell: gpusOf },
];
const ACTIONS = { title: "Actions", cell: (lease) => html`<${LeaseActions} lease=${lease} />` };

export function QueueView({ data, now }) {
  const why = ({ reason, held_nodes: held }) =>
    joined(
      [
        reason ?? "It waits for its turn. Its own page says more.",
        held > 0 && `Room on ${counted(held, "node")} is held for it.`,
      ],
      " ",
    );
  const columns = [
    { title: "Place", sort: "position", cell: ({ position }) => number(position) },
    ...WHO_AND_WHAT,
    { title: "Priority", sort: "priority", cell: ({ priority }) => String(priority) },
    { title: "Queued", sort: "since", cell: ({ since }) => `${duration(now - since)} ago` },
    { title: "Starts", cell: (lease) => startOf(lease, now) },
    { title: "Why it waits", cell: why },
    ACTIONS,
  ];
  return html`
    <${Toolbar} data=${data} total=${data.summary.cluster.queued} noun="waiting job" />
    <${Table} label="Queue" columns=${columns} rows=${data.leases} keyOf=${keyOf} sortedBy=${state.url.sort || "position"} />`;
}

export function LeasesView({ data, now }) {
  const nodes = ({ nodes: named, node_count: count }) =>
    html`
    ${named.map((name, at) => html`${at > 0 && ", "}${nodeLink(name)}`)}
    ${count > named.length && ` and ${number(count - named.length)} more`}`;
  const status = (lease) =>
    html`${joined([lease.state, lease.preemptible && "preemptible"])} ${lease.problems
      ?.filter((kind) => kind !== lease.state)
      .map(leaseProblem)
      .map(tag)}`;
  const columns = [
    ...WHO_AND_WHAT,
    { title: "Nodes", cell: nodes },
    { title: "State", sort: "state", cell: status },
    { title: "Granted", sort: "since", cell: ({ since }) => `${duration(now - since)} ago` },
    { title: "End", sort: "end", cell: (lease) => ending(lease, now) },
    ACTIONS,
  ];
  return html`
    <${Toolbar} data=${data} total=${data.summary.cluster.leases} noun="lease" />
    <${Table} label="Leases" columns=${columns} rows=${data.leases} keyOf=${keyOf} sortedBy=${state.url.sort || "-since"} />`;
}
