// Draws the parts about the whole cluster: totals, the legend, notices and the latest changes.

import { arrange, byId, element, fill } from "./elements.js";
import { GPU_STATES, counted, duration, number, sizes } from "./format.js";

const filterButtons = new Map();
const sliceKey = element(
  "span", { class: "key" }, element("span", { class: "mark slice", "aria-hidden": "true" }), "MIG slice",
);

export function drawSummary(data, filter) {
  drawTotals(data);
  drawLegend(data, filter);
  drawEvents(data);
  const { simulated, cluster } = data;
  byId("simulated").hidden = !simulated;
  fill(
    byId("simulated"),
    simulated === cluster.nodes ? "Demo: all nodes are simulated" : `Simulated: ${counted(simulated, "node")}`,
  );
}

export function drawNotices(data, failure) {
  const notice = (kind, title, text) =>
    element("p", { class: `notice ${kind}` }, element("strong", {}, title), ` ${text}`);
  const { telemetry_problem: stale, store_problem: store, warnings = [] } = data ?? {};
  fill(
    byId("notices"),
    failure && notice("error", failure.title, failure.text),
    stale && notice("error", "Telemetry is stale.", `No node has a fresh reading, so nothing is granted: ${stale}`),
    store && notice("error", "The database cannot be written.", store),
    ...warnings.filter((text) => text !== stale).map((text) => notice("warning", "Warning:", text)),
  );
}

function drawTotals({ cluster, gpu_states: gpus }) {
  const total = (label, part, whole) =>
    element("div", {}, element("dt", {}, label), element("dd", {}, element("b", {}, part), ` ${whole}`));
  const [freeMemory, memory] = sizes(cluster.free_memory_bytes, cluster.memory_bytes);
  fill(
    byId("totals"),
    total("Free GPUs", number(gpus.free), `of ${number(cluster.gpus)}`),
    total("Ready nodes", number(cluster.ready_nodes), `of ${number(cluster.nodes)}`),
    total("Leases", number(cluster.leases), `on ${counted(gpus.leased + gpus.shared + gpus.idle, "GPU")}`),
    total("Free cores", number(Math.floor(cluster.free_cpus)), `of ${number(cluster.cpus)}`),
    total("Free memory", freeMemory, `of ${memory}`),
  );
}

function drawLegend({ cluster, gpu_states: gpus }, filter) {
  const states = Object.keys(GPU_STATES);
  const segment = (state) => {
    const made = element("span", { class: state, title: `${number(gpus[state])} ${state}` });
    made.style.flexGrow = gpus[state];
    return made;
  };
  fill(byId("bar"), ...states.filter((state) => gpus[state]).map(segment));
  arrange(byId("gpu-states"), [...states.map((state) => filterButton("gpu", state, gpus[state], filter)), sliceKey]);
  const nodes = Object.entries(cluster.node_states).reverse();
  arrange(byId("node-states"), nodes.map(([state, count]) => filterButton("node", state, count, filter)));
}

// Buttons are reused across refreshes, so that they keep the focus.
function filterButton(kind, state, count, filter) {
  const key = `${kind} ${state}`;
  if (!filterButtons.has(key)) {
    const { mark, meaning } = kind === "gpu" ? GPU_STATES[state] : {};
    const sample = mark && element("span", { class: `mark ${state}`, "aria-hidden": "true" }, mark);
    const attributes = { type: "button", "data-kind": kind, value: state, title: meaning };
    filterButtons.set(key, element("button", attributes, sample, `${state} `, element("b")));
  }
  const button = filterButtons.get(key);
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
