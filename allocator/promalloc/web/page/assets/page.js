// Keeps the filter in the URL, fetches the nodes that match it, and refreshes them every few seconds.

import { arrange, byId, fill } from "./elements.js";
import { drawNotices, drawSummary } from "./summary.js";
import { askForToken, authorization, onSignIn } from "./token.js";
import { Tile } from "./tile.js";
import { counted, duration, number } from "./format.js";

const REFRESH_MS = 5000;
const TIMEOUT_MS = 10000;
const DEBOUNCE_MS = 150;
const PROBLEM_TYPE = "application/problem+json";

const filter = filterInUrl();
let tiles = new Map();
let data, dataTime, timer, newestCall;
let paused = false;

function filterInUrl() {
  const given = new URLSearchParams(location.search);
  const names = (key) => new Set((given.get(key) ?? "").split(",").filter(Boolean));
  const page = Number(given.get("page"));
  return {
    q: (given.get("q") ?? "").slice(0, byId("search").maxLength),
    gpu: names("card"), // the URL's name for GPU states
    node: names("node"),
    page: Number.isSafeInteger(page) && page > 1 ? page : 1,
  };
}

function query() {
  const { q, gpu, node, page } = filter;
  const fields = { q, card: [...gpu].join(), node: [...node].join(), page: page > 1 && page };
  const text = String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
  return text && `?${text.replaceAll("%2C", ",")}`;
}

function keepInUrl() {
  if (location.search !== query()) history.replaceState(null, "", location.pathname + query());
}

function changeFilter(fields, delay = 0) {
  Object.assign(filter, { page: 1 }, fields);
  newestCall = undefined; // ignore any reply in flight, which is for the old filter
  clearTimeout(timer);
  timer = setTimeout(refresh, delay);
}

async function refresh() {
  clearTimeout(timer);
  keepInUrl();
  const call = (newestCall = fetchData());
  const { reply, problem, refusal } = await call;
  if (call !== newestCall) return;
  askForToken(Boolean(refusal));
  if (refusal) {
    drawNotices(undefined, authorization().Authorization && { title: "The token was refused.", text: refusal });
    fill(byId("freshness"), "Not signed in");
    document.title = "promalloc: sign in";
    return;
  }
  if (!paused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  if (reply) {
    [data, dataTime] = [reply, new Date().toLocaleTimeString()];
    filter.page = data.page;
    keepInUrl();
    draw();
  }
  const shown = data ? `What is shown is from ${dataTime}.` : "";
  drawNotices(data, problem && { title: problem, text: `${shown} This page keeps trying.` });
  document.body.classList.toggle("disconnected", Boolean(problem));
  document.title = problem ? "promalloc: no answer" : `promalloc: ${counted(data.gpu_states.free, "free GPU")}`;
  if (problem) fill(byId("freshness"), data ? `Last answer ${dataTime}` : "No answer yet");
}

async function fetchData() {
  try {
    const options = { headers: authorization(), signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(`page/board${query()}`, options);
    if (response.ok) return { reply: await response.json() };
    if ([401, 403].includes(response.status) && response.headers.get("Content-Type") === PROBLEM_TYPE) {
      return { refusal: (await response.json()).detail };
    }
    return { problem: `The allocator's address answers with HTTP ${response.status}.` };
  } catch {
    return { problem: "Cannot reach the allocator." };
  }
}

function draw() {
  drawSummary(data, filter);
  tiles = new Map(data.nodes.map(({ name }) => [name, tiles.get(name) ?? new Tile()]));
  for (const node of data.nodes) tiles.get(node.name).draw(node, data.leases);
  arrange(byId("map"), [...tiles.values()].map((tile) => tile.root));

  const { nodes, telemetry_age_seconds: age } = data.cluster;
  const filtered = Boolean(filter.q || filter.gpu.size || filter.node.size);
  const all = counted(nodes, "node");
  fill(byId("matching"), filtered ? `Matching: ${number(data.matching)} of ${all}` : all);
  fill(byId("freshness"), `Updated ${dataTime}`, age !== null && ` · newest reading ${duration(age)} old`);
  fill(byId("position"), `Page ${data.page} of ${data.pages}`);
  byId("clear").hidden = !filtered;
  byId("pager").hidden = data.pages === 1;
  // Not the `disabled` attribute, which would take the focus from the button.
  byId("previous").setAttribute("aria-disabled", data.page === 1);
  byId("next").setAttribute("aria-disabled", data.page === data.pages);
}

function turnPage(step) {
  changeFilter({ page: Math.min(data.pages, Math.max(1, filter.page + step)) });
  if (byId("map").getBoundingClientRect().top < 0) byId("map").scrollIntoView();
}

function toggleState({ target }) {
  const button = target.closest("button");
  if (!button) return;
  const chosen = filter[button.dataset.kind];
  if (!chosen.delete(button.value)) chosen.add(button.value);
  changeFilter({});
}

byId("search").value = filter.q;
byId("search").addEventListener("input", ({ target }) => changeFilter({ q: target.value }, DEBOUNCE_MS));
byId("gpu-states").addEventListener("click", toggleState);
byId("node-states").addEventListener("click", toggleState);
byId("previous").addEventListener("click", () => turnPage(-1));
byId("next").addEventListener("click", () => turnPage(1));
byId("clear").addEventListener("click", () => {
  byId("search").value = "";
  byId("search").focus();
  changeFilter({ q: "", gpu: new Set(), node: new Set() });
});
byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").setAttribute("aria-pressed", paused);
  refresh();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  byId("search").focus();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !paused) refresh();
});
onSignIn(refresh);
refresh();
