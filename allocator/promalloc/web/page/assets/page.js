// Draws the frame of the page: the header, the notices, the links to the views, and the present view.

import { Component, render } from "./libraries/preact.module.js";
import { Dialog } from "./actions.js";
import { hasToken, setToken } from "./api.js";
import { counted, duration, number } from "./format.js";
import { Field, Link, html, onFields, text } from "./parts.js";
import { needsToken, refresh, start, state, update, viewOf } from "./state.js";
import { LeaseView } from "./views/lease.js";
import { LeasesView, QueueView } from "./views/lists.js";
import { MapView } from "./views/map.js";
import { TimelineView } from "./views/timeline.js";
import { TroubleView } from "./views/trouble.js";
import { UsageView } from "./views/usage.js";

const VIEWS = {
  map: { title: "Map", View: MapView },
  queue: { title: "Queue", View: QueueView, count: ({ cluster }) => cluster.queued },
  leases: { title: "Leases", View: LeasesView, count: ({ cluster }) => cluster.leases },
  timeline: { title: "Timeline", View: TimelineView },
  trouble: { title: "Trouble", View: TroubleView, count: ({ problems }) => problems },
  usage: { title: "Usage", View: UsageView },
  lease: { title: "Lease", View: LeaseView },
};
// These are about what the URL asks for, so the allocator is well and asking again cannot help.
const BAD_URL = ["not_found", "invalid_request"];

const clockTime = (milliseconds) => new Date(milliseconds).toLocaleTimeString();

function Page() {
  const { summary, data, failure, question } = state;
  const { title, View } = VIEWS[viewOf(state.url)];
  document.title = `promalloc: ${needsToken() ? "sign in" : failure ? "not up to date" : title}`;
  const content = html`
    <${Tabs} />
    <main tabindex="-1" class=${failure ? "outdated" : ""}>
      ${data ? html`<${View} data=${data} now=${summary.now} />` : !failure && html`<p class="quiet">Loading…</p>`}
    </main>`;
  return html`
    <${Header} />
    <${Notices} />
    ${needsToken() ? html`<main><${SignIn} /></main>` : content}
    ${question && html`<${Dialog} question=${question} />`}`;
}

function Header() {
  const { summary, paused } = state;
  const { simulated, cluster, caller } = needsToken() ? {} : (summary ?? {});
  function pause() {
    update({ paused: !paused });
    refresh();
  }
  function signOut() {
    setToken(null);
    location.reload();
  }
  return html`
    <header>
      <h1><img src="page/assets/icon.svg" alt="" width="22" height="22" />promalloc</h1>
      ${
        simulated > 0 &&
        html`
        <p id="simulated">
          ${simulated === cluster.nodes ? "Demo: all nodes are simulated" : `Simulated: ${counted(simulated, "node")}`}
        </p>`
      }
      <${Freshness} />
      <button id="pause" type="button" aria-pressed=${paused} onClick=${pause}>Pause</button>
      ${caller && html`<p id="caller" class="quiet">${text(caller.user)} (${caller.role})</p>`}
      ${hasToken() && !needsToken() && html`<button type="button" onClick=${signOut}>Sign out</button>`}
    </header>`;
}

// The age of the readings goes on growing while no new ones come.
class Freshness extends Component {
  componentDidMount() {
    setInterval(() => this.forceUpdate(), 1000);
  }

  render() {
    const { summary, receivedAt } = state;
    const age = summary?.cluster.telemetry_age_seconds ?? null;
    const reading = age === null ? "" : ` · newest reading ${duration(age + (Date.now() - receivedAt) / 1000)} old`;
    const words = needsToken()
      ? "Not signed in"
      : summary
        ? `Updated ${clockTime(receivedAt)}${reading}`
        : "No answer yet";
    return html`<p id="freshness" class="quiet">${words}</p>`;
  }
}

function Notices() {
  const { summary, data, failure, paused, receivedAt, outcome } = state;
  const notice = ({ level, title, text: rest }) =>
    html`<p class="notice ${level}"><strong>${title}</strong> ${rest}</p>`;
  const shown = data ? `What is shown is from ${clockTime(receivedAt)}.` : "";
  const again = paused || BAD_URL.includes(failure?.code) ? "" : " This page keeps trying.";
  const notices = needsToken()
    ? [hasToken() && { level: "error", title: "The token was refused.", text: failure.detail }]
    : [
        failure && { level: "error", title: failure.detail, text: shown + again },
        paused && { level: "warning", title: "Paused.", text: shown },
        ...(summary?.notices ?? []),
      ];
  return html`
    <div id="notices" role="alert" class=${failure ? "pinned" : ""}>${notices.filter(Boolean).map(notice)}</div>
    <div id="outcome" role="status">
      ${
        outcome &&
        html`
        <p class="notice ${outcome.failed ? "error" : "good"}">
          <span>${outcome.text}</span><button type="button" onClick=${() => update({ outcome: undefined })}>Dismiss</button>
        </p>`
      }
    </div>`;
}

function Tabs() {
  const tab = ([view, { title, count }]) => html`
    <${Link} to=${{ view: view !== "map" && view }} aria-current=${view === viewOf(state.url) ? "page" : undefined}>
      ${title}${state.summary && count?.(state.summary) > 0 && html` <b>${number(count(state.summary))}</b>`}
    <//>`;
  return html`<nav id="views" aria-label="Views">${Object.entries(VIEWS)
    .filter(([view]) => view !== "lease")
    .map(tab)}</nav>`;
}

const focus = (input) => input && queueMicrotask(() => input.focus());

function SignIn() {
  function signIn({ token }) {
    setToken(token);
    document.getElementById("token").value = "";
    refresh();
  }
  return html`
    <form class="panel fields" onSubmit=${onFields(signIn)}>
      <${Field} label="Token">
        <input id="token" name="token" type="password" required pattern="\\s*[!-~]+\\s*" autocomplete="off" ref=${focus} />
      <//>
      <button>Sign in</button>
      <p class="quiet">A viewer's token is enough to look. It is kept until this tab closes.</p>
    </form>`;
}

document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (event.key !== "/" || !search || event.target.closest("input, select, dialog") || event.ctrlKey || event.metaKey)
    return;
  event.preventDefault();
  search.focus();
});
start(() => render(html`<${Page} />`, document.getElementById("page")));
