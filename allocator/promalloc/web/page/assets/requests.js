// Says what can be had now, and has the forms that try a request and that make a reservation.

import { act, mayRequest } from "./actions.js";
import { call } from "./api.js";
import { counted, joined, number, shortModel, when, whenAndFromNow } from "./format.js";
import { Field, html, onFields, text } from "./parts.js";
import { refine, state, update } from "./state.js";

const MAX_NODES_NAMED = 5;
const NOT_NOW = ["busy", "over_quota"];

export function Available({ available }) {
  const card = ({ model, gpus, most_on_one_node: most, for_an_hour: forAnHour, limited_by: limitedBy }) => html`
    <li key=${model} class=${gpus ? "" : "none"}>
      <b>${number(gpus)}</b> ${text(shortModel(model))}
      <p class="quiet">
        ${joined(
          [
            gpus > 1 && `up to ${most} on a node`,
            forAnHour > gpus && `${number(forAnHour)} for a 1-hour job`,
            limitedBy,
          ],
          " · ",
        )}
      </p>
    </li>`;
  return (
    available.length > 0 &&
    html`
    <section aria-labelledby="available-title">
      <h2 id="available-title">GPUs that you can get now</h2>
      <ul id="available" tabindex="0" aria-labelledby="available-title">${available.map(card)}</ul>
    </section>`
  );
}

export function DryRun({ models }) {
  const { gpus, workers, gpu_model: model, max_runtime: maxRuntime } = state.url;
  async function run(given) {
    refine({ gpus: "", workers: "", gpu_model: "", max_runtime: "", user: "", page: state.url.page, ...given });
    update({ dryRun: undefined });
    update({
      dryRun: {
        given,
        at: new Date().toLocaleTimeString(),
        ...(await call("POST", "allocate", { ...toRequest(given), dry_run: true })),
      },
    });
  }
  const form = html`
    <form class="fields" onSubmit=${onFields(run)}>
      <${ShapeFields} models=${models} gpus=${gpus} workers=${workers} model=${model} />
      <${Field} label="Time limit" name="max_runtime" placeholder="none, or 2h" defaultValue=${maxRuntime} />
      ${!state.summary.caller && html`<${Field} label="User" name="user" defaultValue=${state.url.user} />`}
      <button>Try it</button>
    </form>
    <div id="dry-run" role="status">${state.dryRun && html`<${Answer} ...${state.dryRun} />`}</div>`;
  return html`
    <details class="panel" open=${Boolean(gpus) || undefined}>
      <summary>Try a request</summary>
      ${mayRequest() ? form : html`<p>A viewer's token cannot make requests. Sign in with a user's.</p>`}
    </details>`;
}

export function Reserve({ models }) {
  async function reserve({ start, ...given }, form) {
    const describe = (reply) =>
      `Reserved from ${when(reply.start, state.summary.now)}. To use it, give a job --reservation ${reply.reservation}.`;
    // With the form empty, a second click cannot book the same again.
    if (await act(["POST", "reservations", { ...toRequest(given), start: new Date(start).toISOString() }], describe))
      form.reset();
  }
  return (
    mayRequest() &&
    html`
    <details class="panel">
      <summary>Reserve GPUs</summary>
      <form class="fields" onSubmit=${onFields(reserve)}>
        <${ShapeFields} models=${models} />
        <${Field} label="Start" name="start" type="datetime-local" required />
        <${Field} label="Duration" name="duration" placeholder="8h" required />
        ${!state.summary.caller && html`<${Field} label="User" name="user" placeholder="your login" required />`}
        <button>Reserve</button>
      </form>
    </details>`
  );
}

const ShapeFields = ({ models, gpus, workers, model }) => html`
  <${Field} label="GPUs per worker" name="gpus" type="number" min="0" step="any" required defaultValue=${gpus || 1} />
  <${Field} label="Workers" name="workers" type="number" min="1" required defaultValue=${workers || 1} />
  <${Field} label="Model">
    <select name="gpu_model">
      <option value="">Any</option>
      ${models.map(shortModel).map((each) => html`<option key=${each} defaultSelected=${each === model}>${each}</option>`)}
    </select>
  <//>`;

const toRequest = ({ gpus, workers, ...rest }) => ({ gpus: Number(gpus), workers: Number(workers), ...rest });

function Answer({ given, at, reply, problem }) {
  if (problem && !NOT_NOW.includes(problem.code)) return html`<p class="notice error">${problem.detail}</p>`;
  const nodes = [...new Set(reply?.members.map((member) => member.node))];
  const where = nodes.length > MAX_NODES_NAMED ? counted(nodes.length, "node") : nodes.join(", ");
  const start = problem?.estimated_start
    ? `In the queue it would start at about ${whenAndFromNow(problem.estimated_start, state.summary.now)}.`
    : "It can wait in the queue, but its start cannot be estimated.";
  return html`
    <p class="notice ${reply ? "good" : "warning"}">
      Tried at ${at}. ${reply ? `It would start at once, on ${where}.` : `${problem.detail} ${start}`}
    </p>
    <pre><code>${commandFor(given, Boolean(problem))}</code></pre>`;
}

function commandFor({ gpus, workers, gpu_model: model, max_runtime: maxRuntime, user }, mustWait) {
  const quoted = (word) => (/^[\w.:+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const flag = (name, value) => value && `--${name} ${quoted(value)}`;
  const flags = [
    flag("gpus", gpus),
    workers > 1 && flag("workers", workers),
    flag("gpu-model", model),
    flag("max-runtime", maxRuntime),
    flag("user", user),
  ];
  return joined(["promalloc run", ...flags, mustWait && "--wait", "-- python train.py"], " ");
}
