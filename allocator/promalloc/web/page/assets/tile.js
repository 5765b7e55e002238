// One node on the map: its cards, who holds them, and on request their readings.

import { element, fill } from "./elements.js";
import { CARD_STATES, counted, duration, number, ranges, sizes } from "./words.js";

export class Tile {
  #face = element("div");
  #summary = element("summary");
  #readings = element("div", { class: "readings" });
  #details = element("details", {}, this.#summary, this.#readings);
  #node;
  root = element("article", {}, this.#face, this.#details);

  constructor() {
    this.#details.addEventListener("toggle", () => this.#drawReadings());
  }

  draw(node, leases) {
    this.#node = node;
    this.root.setAttribute("aria-label", node.name);
    this.root.dataset.state = node.state;
    fill(
      this.#face,
      element("div", { class: "title" }, element("h3", {}, node.name), element("span", { class: "state" }, node.state)),
      element("p", { class: "model quiet" }, hardware(node.cards)),
      node.reason && element("p", { class: "reason" }, node.reason),
      node.drain && element("p", { class: "reason" }, node.drain),
      node.cards.length > 0 && element("div", { class: "cards" }, ...marks(node.cards, leases)),
      element("ul", { class: "holders" }, ...holderLines(node, leases)),
    );
    const [freeMemory, memory] = sizes(node.free_memory, node.memory);
    fill(this.#summary, `Free: ${number(node.free_cpus)}/${number(node.cpus)} cores, ${freeMemory}/${memory}`);
    this.#drawReadings();
  }

  #drawReadings() {
    const { address, cards } = this.#node;
    if (this.#details.open) fill(this.#readings, element("p", {}, `Address ${address}`), ...cards.map(reading));
    else fill(this.#readings);
  }
}

const shortModel = (model) => model.replace(/^NVIDIA /, "");

function hardware(cards) {
  const counts = new Map();
  for (const { model, slice } of cards) if (!slice) counts.set(model, (counts.get(model) ?? 0) + 1);
  return [...counts].map(([model, count]) => `${count} × ${shortModel(model)}`).join(", ") || "No GPU";
}

// A split card is a frame around its slices, which follow it.
function marks(cards, leases) {
  const drawn = [];
  let frame;
  for (const card of cards) {
    if (card.state === "split") {
      frame = element("span", { class: "split", role: "group", "aria-label": `GPU ${card.index}, in MIG slices` });
      drawn.push(frame);
    } else if (card.slice && frame) frame.append(mark(card, leases));
    else drawn.push(mark(card, leases));
  }
  return drawn;
}

function mark(card, leases) {
  const name = card.slice ? `${shortModel(card.model)} of GPU ${card.index}` : `GPU ${card.index}`;
  const label = [`${name}: ${card.state}`, ...notes(card, leases).map((note) => note.join(" "))].join("\n");
  const classes = ["mark", card.state, card.slice && "slice", card.passed_over && "passed-over"];
  return element(
    "span", { class: classes.filter(Boolean).join(" "), role: "img", "aria-label": label, title: label },
    CARD_STATES[card.state].mark,
  );
}

// What there is to say of a card, or of a node's leases that have none. Each note is [who, what, lease].
function notes(place, leases) {
  const said = (place.leases ?? []).map((id) => {
    const { user, job, state, idle_for: idleFor } = leases[id];
    const standing = place.state === "settling" ? "settling" : (state ?? (idleFor && `idle ${duration(idleFor)}`));
    const unbroken = standing && `(${standing.replaceAll(" ", "\u00a0")})`;
    return [user, [job, unbroken].filter(Boolean).join(" "), id];
  });
  if (place.more_leases) said.push(["", `and ${counted(place.more_leases, "more lease")}`]);
  if (place.foreign_users) said.push([place.foreign_users, "(no lease)"]);
  else if (place.state === "foreign") said.push(["", "unknown user (no lease)"]);
  if (place.faults) said.push(["", `fault: ${place.faults}`]);
  if (place.uuid && place.drain !== undefined) said.push(["", place.drain ? `drained: ${place.drain}` : "drained"]);
  return said;
}

// Cards that have the same note share a line.
function holderLines(node, leases) {
  const lines = new Map();
  for (const card of node.cards) {
    for (const note of notes(card, leases)) {
      const key = JSON.stringify(note);
      if (!lines.has(key)) lines.set(key, { note, indices: [] });
      lines.get(key).indices.push(card.index);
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

function reading(card) {
  const facts = [
    card.state,
    card.used !== undefined && card.memory && `${sizes(card.used, card.memory).join("/")} used`,
    card.utilization !== undefined && `${Math.round(card.utilization * 100)}% load`,
    card.temperature !== undefined && `${Math.round(card.temperature)} °C`,
  ];
  const name = card.slice ? `Slice ${card.model.split(" ").at(-1)}` : `GPU ${card.index}`;
  return element(
    "p", {}, element("b", {}, name), ` ${facts.filter(Boolean).join(", ")} `, element("code", {}, card.uuid),
  );
}
