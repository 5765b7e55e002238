// Draws one node: its GPUs, who holds them, and their readings when it is expanded.

import { element, fill } from "./elements.js";
import { GPU_STATES, counted, duration, number, ranges, sizes } from "./format.js";

export class Tile {
  #overview = element("div");
  #summary = element("summary");
  #readings = element("div", { class: "readings" });
  #details = element("details", {}, this.#summary, this.#readings);
  #node;
  root = element("article", {}, this.#overview, this.#details);

  constructor() {
    this.#details.addEventListener("toggle", () => this.#drawReadings());
  }

  draw(node, leases) {
    this.#node = node;
    this.root.setAttribute("aria-label", node.name);
    this.root.dataset.state = node.state;
    fill(
      this.#overview,
      element("div", { class: "title" }, element("h3", {}, node.name), element("span", { class: "state" }, node.state)),
      element("p", { class: "model quiet" }, hardware(node.gpus)),
      node.reason && element("p", { class: "reason" }, node.reason),
      node.drain && element("p", { class: "reason" }, node.drain),
      node.gpus.length > 0 && element("div", { class: "gpus" }, ...marks(node.gpus, leases)),
      element("ul", { class: "holders" }, ...holderLines(node, leases)),
    );
    const [freeMemory, memory] = sizes(node.free_memory, node.memory);
    fill(this.#summary, `Free: ${number(node.free_cpus)}/${number(node.cpus)} cores, ${freeMemory}/${memory}`);
    this.#drawReadings();
  }

  #drawReadings() {
    const { address, gpus } = this.#node;
    if (this.#details.open) fill(this.#readings, element("p", {}, `Address ${address}`), ...gpus.map(reading));
    else fill(this.#readings);
  }
}

const shortModel = (model) => model.replace(/^NVIDIA /, "");

function hardware(gpus) {
  const counts = new Map();
  for (const { model, slice } of gpus) if (!slice) counts.set(model, (counts.get(model) ?? 0) + 1);
  return [...counts].map(([model, count]) => `${count} × ${shortModel(model)}`).join(", ") || "No GPU";
}

// A GPU in MIG mode is drawn as a frame around its slices, which follow it in the list.
function marks(gpus, leases) {
  const drawn = [];
  let frame;
  for (const gpu of gpus) {
    if (gpu.state === "split") {
      frame = element("span", { class: "split", role: "group", "aria-label": `GPU ${gpu.index}, in MIG slices` });
      drawn.push(frame);
    } else if (gpu.slice && frame) frame.append(mark(gpu, leases));
    else drawn.push(mark(gpu, leases));
  }
  return drawn;
}

function mark(gpu, leases) {
  const name = gpu.slice ? `${shortModel(gpu.model)} of GPU ${gpu.index}` : `GPU ${gpu.index}`;
  const label = [`${name}: ${gpu.state}`, ...notes(gpu, leases).map((note) => note.join(" "))].join("\n");
  const classes = ["mark", gpu.state, gpu.slice && "slice", gpu.filtered_out && "filtered-out"];
  return element(
    "span", { class: classes.filter(Boolean).join(" "), role: "img", "aria-label": label, title: label },
    GPU_STATES[gpu.state].mark,
  );
}

// Returns the notes on a GPU, or on a node's CPU-only leases. Each note is [who, what, lease].
function notes(subject, leases) {
  const found = (subject.leases ?? []).map((id) => {
    const { user, job, state, idle_for: idleFor } = leases[id];
    const status = subject.state === "settling" ? "settling" : (state ?? (idleFor && `idle ${duration(idleFor)}`));
    const suffix = status && `(${status.replaceAll(" ", "\u00a0")})`;
    return [user, [job, suffix].filter(Boolean).join(" "), id];
  });
  if (subject.more_leases) found.push(["", `and ${counted(subject.more_leases, "more lease")}`]);
  if (subject.foreign_users) found.push([subject.foreign_users, "(no lease)"]);
  else if (subject.state === "foreign") found.push(["", "unknown user (no lease)"]);
  if (subject.faults) found.push(["", `fault: ${subject.faults}`]);
  if (subject.uuid && subject.drain !== undefined) found.push(["", subject.drain ? `drained: ${subject.drain}` : "drained"]);
  return found;
}

// GPUs that have the same note share a line.
function holderLines(node, leases) {
  const lines = new Map();
  for (const gpu of node.gpus) {
    for (const note of notes(gpu, leases)) {
      const key = JSON.stringify(note);
      if (!lines.has(key)) lines.set(key, { note, indices: [] });
      lines.get(key).indices.push(gpu.index);
    }
  }
  return [
    ...[...lines.values()].map(({ note, indices }) => holderLine(ranges(indices), note)),
    ...notes(node, leases).map((note) => holderLine("CPU", note)),
  ];
}

function holderLine(where, [who, what, lease]) {
  return element(
    "li", {},
    element("span", { class: "where" }, where),
    element("span", {}, who && element("b", {}, element("bdi", {}, who)), " ", element("bdi", {}, what)),
    lease && element("code", {}, lease),
  );
}

function reading(gpu) {
  const facts = [
    gpu.state,
    gpu.used !== undefined && gpu.memory && `${sizes(gpu.used, gpu.memory).join("/")} used`,
    gpu.utilization !== undefined && `${Math.round(gpu.utilization * 100)}% load`,
    gpu.temperature !== undefined && `${Math.round(gpu.temperature)} °C`,
  ];
  const name = gpu.slice ? `Slice ${gpu.model.split(" ").at(-1)}` : `GPU ${gpu.index}`;
  return element(
    "p", {}, element("b", {}, name), ` ${facts.filter(Boolean).join(", ")} `, element("code", {}, gpu.uuid),
  );
}
