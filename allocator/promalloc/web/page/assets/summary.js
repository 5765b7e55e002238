// The parts about the whole cluster: totals, the legend, notices and the latest changes.

import { arrange, byId, element, fill } from "./elements.js";
import { CARD_STATES, counted, duration, number, sizes } from "./words.js";

const choices = new Map();
const sliceKey = element(
  "span", { class: "key" }, element("span", { class: "mark slice", "aria-hidden": "true" }), "MIG slice",
);

export function drawSummary(board, filter) {
  drawTotals(board);
  drawLegend(board, filter);
  drawEvents(board);
  const { simulated, cluster } = board;
  byId("simulated").hidden = !simulated;
  fill(
    byId("simulated"),
    simulated === cluster.nodes ? "Demo: all nodes are simulated" : `Simulated: ${counted(simulated, "node")}`,
  );
}

export function drawNotices(board, failure) {
  const notice = (kind, title, text) =>
    element("p", { class: `notice ${kind}` }, element("strong", {}, title), ` ${text}`);
  const { telemetry_problem: stale, store_problem: store, warnings = [] } = board ?? {};
  fill(
    byId("notices"),
    failure && notice("grave", failure.title, failure.text),
    stale && notice("grave", "Telemetry is stale.", `No node has a fresh reading, so nothing is granted: ${stale}`),
    store && notice("grave", "The database cannot be written.", store),
    ...warnings.filter((text) => text !== stale).map((text) => notice("mild", "Warning:", text)),
  );
}

function drawTotals({ cluster, card_states: cards }) {
  const total = (label, part, whole) =>
    element("div", {}, element("dt", {}, label), element("dd", {}, element("b", {}, part), ` ${whole}`));
  const [freeMemory, memory] = sizes(cluster.free_memory_bytes, cluster.memory_bytes);
  fill(
    byId("totals"),
    total("Free GPUs", number(cards.free), `of ${number(cluster.gpus)}`),
    total("Ready nodes", number(cluster.ready_nodes), `of ${number(cluster.nodes)}`),
    total("Leases", number(cluster.leases), `on ${counted(cards.leased + cards.shared + cards.idle, "GPU")}`),
    total("Free cores", number(Math.floor(cluster.free_cpus)), `of ${number(cluster.cpus)}`),
    total("Free memory", freeMemory, `of ${memory}`),
  );
}

function drawLegend({ cluster, card_states: cards }, filter) {
  const states = Object.keys(CARD_STATES);
  const segment = (state) => {
    const made = element("span", { class: state, title: `${number(cards[state])} ${state}` });
    made.style.flexGrow = cards[state];
    return made;
  };
  fill(byId("bar"), ...states.filter((state) => cards[state]).map(segment));
  arrange(byId("card-states"), [...states.map((state) => choice("card", state, cards[state], filter)), sliceKey]);
  const nodes = Object.entries(cluster.node_states).reverse();
  arrange(byId("node-states"), nodes.map(([state, count]) => choice("node", state, count, filter)));
}

// A button outlives each refresh, and so does its focus.
function choice(kind, state, count, filter) {
  const key = `${kind} ${state}`;
  if (!choices.has(key)) {
    const { mark, meaning } = kind === "card" ? CARD_STATES[state] : {};
    const sample = mark && element("span", { class: `mark ${state}`, "aria-hidden": "true" }, mark);
    const attributes = { type: "button", "data-kind": kind, value: state, title: meaning };
    choices.set(key, element("button", attributes, sample, `${state} `, element("b")));
  }
  const button = choices.get(key);
  button.setAttribute("aria-pressed", filter[kind].has(state));
  button.classList.toggle("none", !count);
  fill(button.lastChild, number(count));
  return button;
}

function drawEvents({ events, now }) {
  byId("changes").hidden = !events.length;
  const line = ({ time, kind, node, gpu, before, after, reason }) =>
    element(
      "li", {},
      element("span", { class: "quiet" }, `${duration(now - time)} ago`),
      element(
        "span", {},
        element("b", {}, element("bdi", {}, [node, gpu].filter(Boolean).join(" "))),
        " ",
        after ? [before, after].filter(Boolean).join(" → ") : kind.replaceAll("_", " "),
        reason && element("bdi", { class: "quiet" }, `: ${reason}`),
      ),
    );
  fill(byId("events"), ...events.map(line));
}
