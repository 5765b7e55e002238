// Holds all that the page shows, keeps the view in the URL, and refreshes it every few seconds.

import { call, path } from "./api.js";

const REFRESH_MS = 5000;
const VIEWS = ["map", "queue", "leases", "timeline", "trouble", "usage"];
const SENT = ["q", "card", "node", "page", "sort", "days"]; // the URL's parameters that the allocator reads

export const state = {
  url: fromLocation(),
  summary: undefined,
  data: undefined, // the present view's, once it has come
  receivedAt: undefined,
  failure: undefined, // the problem that the last refresh met
  paused: false,
  question: undefined, // what the open dialog asks
  outcome: undefined, // what came of the last action
  dryRun: undefined,
};

let draw, timer, newestCall;

export function start(drawPage) {
  draw = drawPage;
  addEventListener("popstate", () => show(fromLocation()));
  document.addEventListener("visibilitychange", () => document.hidden || state.paused || refresh());
  draw();
  refresh();
}

export function update(fields) {
  Object.assign(state, fields);
  draw();
}

export const viewOf = (url) => (url.lease ? "lease" : VIEWS.includes(url.view) ? url.view : "map");

export function address(url) {
  const query = new URLSearchParams(Object.entries(url).filter(([, value]) => value));
  return location.pathname + (query.size ? `?${query}`.replaceAll("%2C", ",") : "");
}

// Opens another view, as a step in the browser's history.
export function go(url) {
  history.pushState(null, "", address(url));
  show(url);
  scrollTo(0, 0);
  document.querySelector("main").focus({ preventScroll: true });
}

// Changes what the present view shows. It goes back to the first page unless `fields` names one.
export function refine(fields, delay = 0) {
  const { page, ...kept } = state.url;
  show({ ...kept, ...fields }, delay);
}

export async function refresh() {
  clearTimeout(timer);
  history.replaceState(null, "", address(state.url));
  const view = viewOf(state.url);
  const query = new URLSearchParams(SENT.filter((name) => state.url[name]).map((name) => [name, state.url[name]]));
  const route = view === "lease" ? path("page", "leases", state.url.lease) : path("page", view);
  const made = (newestCall = call("GET", `${route}?${query}`));
  const { reply, problem } = await made;
  if (made !== newestCall) return;
  if (reply) update({ data: reply, summary: reply.summary, receivedAt: Date.now(), failure: undefined });
  else update({ failure: problem });
  if (!state.paused && !document.hidden && !needsToken()) timer = setTimeout(refresh, REFRESH_MS);
}

export const needsToken = () => ["unauthenticated", "denied"].includes(state.failure?.code);

function show(url, delay = 0) {
  const isOther = viewOf(url) !== viewOf(state.url) || url.lease !== state.url.lease;
  newestCall = undefined; // ignore any reply in flight, which is for the old URL
  update({ url, ...(isOther && { data: undefined, outcome: undefined, question: undefined, dryRun: undefined }) });
  clearTimeout(timer);
  timer = setTimeout(refresh, delay);
}

function fromLocation() {
  const url = Object.fromEntries(new URLSearchParams(location.search));
  for (const name of ["page", "days"]) if (!/^[1-9]\d{0,8}$/.test(url[name])) delete url[name];
  return url;
}
