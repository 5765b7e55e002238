// Draws one node: its GPUs, who has them and until when, and their readings when it is expanded.

import { Component } from "../libraries/preact.module.js";
import { NodeActions } from "../actions.js";
import { counted, ending, joined, leaseProblem, number, percent, ranges, shortModel, sizes, when } from "../format.js";
import { html, leaseLink, text } from "../parts.js";
import { GPU_FLAGS, GPU_STATES } from "./states.js";

export class Tile extends Component {
  render({ node, leases, now }, { isOpen }) {
    const [freeMemory, memory] = sizes(node.free_memory, node.memory);
    const reasons = [node.reason, node.drain, ...node.trouble].filter(Boolean);
    const missing = (label) =>
      html`<span class="mark missing" role="img" aria-label=${label} title=${label}>${GPU_FLAGS.missing.mark}</span>`;
    return html`
      <article aria-label=${node.name} data-state=${node.state}>
        <div>
          <div class="title"><h3>${node.name}</h3><span class="state">${node.state}</span></div>
          <p class="model quiet">${hardware(node.gpus)}</p>
          ${reasons.map((reason) => html`<p class="reason">${reason}</p>`)}
          ${node.planned_maintenance.map((start) => html`<p class="model">Maintenance from ${when(start, now)}</p>`)}
          <div class="gpus">${marks(node.gpus, leases, now)}${node.missing_gpus.map(missing)}</div>
          <ul class="holders">${holderLines(node, leases, now)}</ul>
        </div>
        <details onToggle=${({ target }) => this.setState({ isOpen: target.open })}>
          <summary>Free: ${number(node.free_cpus)}/${number(node.cpus)} cores, ${freeMemory}/${memory}</summary>
          ${
            isOpen &&
            html`
            <div class="readings"><p>Address ${node.address}</p>${node.gpus.map(reading)}<${NodeActions} node=${node} /></div>`
          }
        </details>
      </article>`;
  }
}

function hardware(gpus) {
  const counts = new Map();
  for (const { model, slice } of gpus) if (!slice) counts.set(model, (counts.get(model) ?? 0) + 1);
  return [...counts].map(([model, count]) => `${count} × ${shortModel(model)}`).join(", ") || "No GPU";
}

// A GPU in MIG mode is drawn as a frame around its slices.
function marks(gpus, leases, now) {
  const slicesOf = ({ index }) =>
    gpus.filter((gpu) => gpu.slice && gpu.index === index).map((gpu) => mark(gpu, leases, now));
  return gpus
    .filter((gpu) => !gpu.slice)
    .map((gpu) =>
      gpu.state === "split"
        ? html`<span class="split" role="group" aria-label="GPU ${gpu.index}, in MIG slices">${slicesOf(gpu)}</span>`
        : mark(gpu, leases, now),
    );
}

function mark(gpu, leases, now) {
  const name = gpu.slice ? `${shortModel(gpu.model)} of GPU ${gpu.index}` : `GPU ${gpu.index}`;
  const lines = notes(gpu, leases, now).map(({ who, what }) => joined([who, what], " "));
  const label = [`${name}: ${joined([gpu.state, gpu.unused])}`, ...lines].join("\n");
  const look = (gpu.state === "leased" && gpu.unused) || gpu.state;
  const classes = joined(["mark", look, gpu.slice && "slice", gpu.filtered_out && "filtered-out"], " ");
  return html`<span class=${classes} role="img" aria-label=${label} title=${label}>${(GPU_STATES[look] ?? GPU_FLAGS[look]).mark}</span>`;
}

// Returns the notes on a GPU, or on the leases that have none of a node's GPUs.
function notes(subject, leases, now) {
  const found = (subject.leases ?? []).map((id) => leaseNote(leases[id], subject, now));
  const { reservation } = subject;
  if (subject.more_leases) found.push({ what: `and ${counted(subject.more_leases, "more lease")}` });
  if (subject.foreign_users)
    found.push({ who: subject.foreign_users, what: `(${joined(["no lease", !subject.leases && subject.unused])})` });
  else if (subject.state === "foreign") found.push({ what: "unknown user (no lease)" });
  if (subject.faults) found.push({ what: `fault: ${subject.faults}` });
  if (subject.uuid && subject.drain !== undefined) found.push({ what: joined(["drained", subject.drain], ": ") });
  if (reservation) {
    const time =
      reservation.start > now ? `from ${when(reservation.start, now)}` : `until ${when(reservation.end, now)}`;
    found.push({ who: reservation.user, what: "(reservation)", time });
  }
  return found;
}

function leaseNote(lease, gpu, now) {
  const isWaiting = lease.state === "queued";
  const isRunning = !isWaiting && gpu.state !== "settling" && ["active", "orphaned"].includes(lease.state);
  const status = isRunning
    ? joined([lease.preemptible && "preemptible", ...(lease.problems ?? []).map(leaseProblem)])
    : isWaiting
      ? "waiting"
      : "settling";
  return {
    who: lease.user,
    what: joined([lease.job, status && `(${status})`], " "),
    lease: lease.lease,
    time: isRunning && ending(lease, now),
  };
}

// GPUs that have the same note share a line.
function holderLines(node, leases, now) {
  const lines = new Map();
  for (const gpu of node.gpus) {
    for (const note of notes(gpu, leases, now)) {
      const key = JSON.stringify(note);
      if (!lines.has(key)) lines.set(key, { note, indices: [] });
      lines.get(key).indices.push(gpu.index);
    }
  }
  return [
    ...[...lines.values()].map(({ note, indices }) => holderLine(ranges(indices), note)),
    ...notes(node, leases, now).map((note) => holderLine("CPU", note)),
  ];
}

const holderLine = (where, { who, what, lease, time }) => html`
  <li key=${lease && `${lease} ${where}`}>
    <span class="where">${where}</span>
    <span>${who && html`<b>${text(who)}</b> `}${text(what)}</span>
    ${lease && leaseLink(lease)}
    ${time && html`<span class="time quiet">${time}</span>`}
  </li>`;

function reading(gpu) {
  const facts = joined([
    gpu.state,
    gpu.used !== undefined && gpu.memory && `${sizes(gpu.used, gpu.memory).join("/")} used`,
    gpu.utilization !== undefined && `${percent(gpu.utilization)} load`,
    gpu.temperature !== undefined && `${Math.round(gpu.temperature)} °C`,
  ]);
  const name = gpu.slice ? `Slice ${gpu.model.split(" ").at(-1)}` : `GPU ${gpu.index}`;
  return html`<p><b>${name}</b> ${facts} <code>${gpu.uuid}</code></p>`;
}
