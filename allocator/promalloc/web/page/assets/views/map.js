// The map: what can be had, the totals by state, and a tile for each node.

import { counted, number, sizes } from "../format.js";
import { Events, Toolbar, html } from "../parts.js";
import { Available, DryRun } from "../requests.js";
import { refine, state } from "../state.js";
import { GPU_FLAGS, GPU_STATES, NODE_STATES } from "./states.js";
import { Tile } from "./tile.js";

const MARKS = { ...GPU_STATES, ...GPU_FLAGS };

export function MapView({ data, now }) {
  const { cluster } = data.summary;
  return html`
    <${Available} available=${data.available} />
    <div class="side-by-side"><${DryRun} models=${data.available.map((each) => each.model)} /><${Legend} /></div>
    <${Totals} cluster=${cluster} flags=${data.flags} />
    <${Toolbar} data=${data} total=${cluster.nodes} noun="node" />
    <section id="map" aria-label="Nodes and their GPUs">
      ${data.nodes.map((node) => html`<${Tile} key=${node.name} node=${node} leases=${data.leases} now=${now} />`)}
    </section>
    <${Events} title="Latest changes" events=${data.events} now=${now} />`;
}

const sample = (name) => html`<span class="mark ${name}" aria-hidden="true">${MARKS[name].mark}</span>`;

function Totals({ cluster, flags }) {
  const { gpu_states: gpus, node_states: nodes } = cluster;
  const states = Object.keys(GPU_STATES);
  const [freeMemory, memory] = sizes(cluster.free_memory_bytes, cluster.memory_bytes);
  const ready = `${number(cluster.ready_nodes)} of ${counted(cluster.nodes, "node")}`;
  const freeCores = `${number(Math.floor(cluster.free_cpus))} of ${counted(cluster.cpus, "core")}`;
  const counts = { ...gpus, ...flags };
  return html`
    <section id="totals" class="panel" aria-label="Totals and filters">
      <p class="quiet">
        ${number(cluster.free_gpus)} of ${counted(cluster.gpus, "GPU")} free · ${ready} ready
        <span class="wide"> · ${freeCores} and ${freeMemory} of ${memory} of RAM free</span>
      </p>
      <div class="stack" aria-hidden="true">
        ${states.filter((name) => gpus[name]).map((name) => html`<span class=${name} style=${{ flexGrow: gpus[name] }}></span>`)}
      </div>
      <div id="states">
        <div class="choices" role="group" aria-label="GPUs">
          <h2>GPUs</h2>${Object.keys(MARKS).map((name) => stateButton("card", name, counts[name] ?? 0, sample(name)))}
        </div>
        <div class="choices" role="group" aria-label="Nodes">
          <h2>Nodes</h2>${Object.keys(NODE_STATES).map((name) => stateButton("node", name, nodes[name]))}
        </div>
      </div>
    </section>`;
}

function stateButton(parameter, name, count, mark) {
  const chosen = new Set(state.url[parameter]?.split(",").filter(Boolean));
  const isChosen = chosen.has(name);
  function toggle() {
    if (!chosen.delete(name)) chosen.add(name);
    refine({ [parameter]: [...chosen].join() });
  }
  return html`
    <button key=${name} type="button" class=${count ? "" : "none"} aria-pressed=${isChosen} onClick=${toggle}>
      ${mark}${name} <b>${number(count)}</b>
    </button>`;
}

const Legend = () => html`
  <details class="panel">
    <summary>What the states mean</summary>
    <h2>GPUs</h2>
    <dl class="facts">
      ${Object.entries(MARKS).map(([name, { meaning }]) => html`<dt>${sample(name)} ${name}</dt><dd>${meaning}</dd>`)}
      <dt><span class="mark slice unknown" aria-hidden="true"></span> round</dt>
      <dd>A MIG slice, in a frame with the others of its GPU</dd>
    </dl>
    <h2>Nodes</h2>
    <dl class="facts">${Object.entries(NODE_STATES).map(([name, meaning]) => html`<dt>${name}</dt><dd>${meaning}</dd>`)}</dl>
  </details>`;
