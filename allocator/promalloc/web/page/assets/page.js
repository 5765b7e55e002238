// Keeps the filter in the URL, asks the allocator what matches it, and asks again every few seconds.

import { arrange, byId, fill } from "./elements.js";
import { drawNotices, drawSummary } from "./summary.js";
import { askForToken, authorization, onSignIn } from "./token.js";
import { Tile } from "./tile.js";
import { counted, duration, number } from "./words.js";

const REFRESH_MS = 5000;
const GIVE_UP_MS = 10000;
const TYPING_MS = 150;
const PROBLEM = "application/problem+json";

const filter = filterInUrl();
let tiles = new Map();
let board, boardTime, timer, newestCall;
let paused = false;

function filterInUrl() {
  const given = new URLSearchParams(location.search);
  const names = (key) => new Set((given.get(key) ?? "").split(",").filter(Boolean));
  const page = Number(given.get("page"));
  return {
    q: (given.get("q") ?? "").slice(0, byId("search").maxLength),
    card: names("card"),
    node: names("node"),
    page: Number.isSafeInteger(page) && page > 1 ? page : 1,
  };
}

function query() {
  const { q, card, node, page } = filter;
  const fields = { q, card: [...card].join(), node: [...node].join(), page: page > 1 && page };
  const text = String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
  return text && `?${text.replaceAll("%2C", ",")}`;
}

function keepInUrl() {
  if (location.search !== query()) history.replaceState(null, "", location.pathname + query());
}

function change(fields, delay = 0) {
  Object.assign(filter, { page: 1 }, fields);
  newestCall = undefined; // a reply that is on its way is for the old filter
  clearTimeout(timer);
  timer = setTimeout(refresh, delay);
}

async function refresh() {
  clearTimeout(timer);
  keepInUrl();
  const call = (newestCall = ask());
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
    [board, boardTime] = [reply, new Date().toLocaleTimeString()];
    filter.page = board.page;
    keepInUrl();
    draw();
  }
  const shown = board ? `What is shown is from ${boardTime}.` : "";
  drawNotices(board, problem && { title: problem, text: `${shown} This page keeps trying.` });
  document.body.classList.toggle("cut-off", Boolean(problem));
  document.title = problem ? "promalloc: no answer" : `promalloc: ${counted(board.card_states.free, "free GPU")}`;
  if (problem) fill(byId("freshness"), board ? `Last answer ${boardTime}` : "No answer yet");
}

async function ask() {
  try {
    const options = { headers: authorization(), signal: AbortSignal.timeout(GIVE_UP_MS) };
    const response = await fetch(`page/board${query()}`, options);
    if (response.ok) return { reply: await response.json() };
    if ([401, 403].includes(response.status) && response.headers.get("Content-Type") === PROBLEM) {
      return { refusal: (await response.json()).detail };
    }
    return { problem: `The allocator's address answers with HTTP ${response.status}.` };
  } catch {
    return { problem: "Cannot reach the allocator." };
  }
}

function draw() {
  drawSummary(board, filter);
  tiles = new Map(board.nodes.map(({ name }) => [name, tiles.get(name) ?? new Tile()]));
  for (const node of board.nodes) tiles.get(node.name).draw(node, board.leases);
  arrange(byId("map"), [...tiles.values()].map((tile) => tile.root));

  const { nodes, telemetry_age_seconds: age } = board.cluster;
  const filtered = Boolean(filter.q || filter.card.size || filter.node.size);
  const all = counted(nodes, "node");
  fill(byId("matching"), filtered ? `Matching: ${number(board.matching)} of ${all}` : all);
  fill(byId("freshness"), `Updated ${boardTime}`, age !== null && ` · newest reading ${duration(age)} old`);
  fill(byId("position"), `Page ${board.page} of ${board.pages}`);
  byId("clear").hidden = !filtered;
  byId("pager").hidden = board.pages === 1;
  // A button that was truly disabled would lose the focus.
  byId("previous").setAttribute("aria-disabled", board.page === 1);
  byId("next").setAttribute("aria-disabled", board.page === board.pages);
}

function turn(step) {
  change({ page: Math.min(board.pages, Math.max(1, filter.page + step)) });
  if (byId("map").getBoundingClientRect().top < 0) byId("map").scrollIntoView();
}

function toggleState({ target }) {
  const button = target.closest("button");
  if (!button) return;
  const chosen = filter[button.dataset.kind];
  if (!chosen.delete(button.value)) chosen.add(button.value);
  change({});
}

byId("search").value = filter.q;
byId("search").addEventListener("input", ({ target }) => change({ q: target.value }, TYPING_MS));
byId("card-states").addEventListener("click", toggleState);
byId("node-states").addEventListener("click", toggleState);
byId("previous").addEventListener("click", () => turn(-1));
byId("next").addEventListener("click", () => turn(1));
byId("clear").addEventListener("click", () => {
  byId("search").value = "";
  byId("search").focus();
  change({ q: "", card: new Set(), node: new Set() });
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
