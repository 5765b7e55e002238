// One list of all trouble and waste, each with its remedy.

import { LeaseActions, NewcomerActions } from "../actions.js";
import { counted, duration, joined, number, secondsOf, when } from "../format.js";
import { Pager, Table, html, leaseLink, nodeLink, tag, text, withCode } from "../parts.js";

// Only waste has `gpu_hours`. Its detail does not say whose it is.
export function describe(
  { kind, detail, lease, user, since, gpu_hours: hours, reclaim_at: reclaimAt, reclaim_is_trial: isTrial },
  now,
) {
  if (hours === undefined) return detail;
  const who = user ?? "an unknown user";
  return joined(
    [
      kind === "intruder" ? `Intruder ${who}: ${detail}.` : `${lease ? "Lease" : "Job"} of ${who}: ${detail}.`,
      `It has lasted ${duration(now - secondsOf(since))}${hours >= 0.01 ? `, and cost ${number(hours)} GPU-hours` : ""}.`,
      reclaimAt && !isTrial && `A rule takes the lease back at ${when(reclaimAt, now)}.`,
    ],
    " ",
  );
}

function actions({ kind, lease, newcomer }) {
  if (newcomer) return html`<${NewcomerActions} address=${newcomer} />`;
  return lease && kind !== "intruder" && html`<${LeaseActions} lease=${lease} />`; // an intruder's victim is not at fault
}

export function TroubleView({ data, now }) {
  const columns = [
    { title: "Kind", cell: ({ kind }) => tag(kind) },
    { title: "Where", cell: ({ node, lease }) => html`${node && nodeLink(node)} ${lease && leaseLink(lease.lease)}` },
    { title: "What is wrong", cell: (problem) => text(describe(problem, now)) },
    { title: "Remedy", cell: ({ remedy }) => withCode(remedy) },
    { title: "Actions", cell: actions },
  ];
  const cases = `${counted(data.matching, "case")} of trouble or waste`;
  const keyOf = ({ kind, node, gpu, lease, user, reservation, newcomer }) =>
    [kind, node, gpu, lease?.lease, user, reservation, newcomer].join();
  return html`
    <div class="toolbar">
      <p role="status">${data.matching ? cases : "Nothing is wrong, and nothing is being wasted."}</p>
      <${Pager} data=${data} />
    </div>
    <${Table} label="Trouble and waste" columns=${columns} rows=${data.problems} keyOf=${keyOf} />`;
}
