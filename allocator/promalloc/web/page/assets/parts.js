// The parts that several views use. In a template, a string only ever becomes text, never markup.

import htm from "./libraries/htm.module.js";
import { h } from "./libraries/preact.module.js";
import { counted, fromNow, joined, number, words } from "./format.js";
import { address, go, refine, state } from "./state.js";

export const html = htm.bind(h);

const DEBOUNCE_MS = 150;

// Isolates a user's text, so that its writing direction cannot reorder the words around it.
export const text = (given) => given && html`<bdi>${given}</bdi>`;

export function Link({ to, children, ...attributes }) {
  function follow(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(to);
  }
  return html`<a href=${address(to)} onClick=${follow} ...${attributes}>${children}</a>`;
}

export const leaseLink = (lease) => html`<${Link} to=${{ lease }}><code>${lease}</code><//>`;

export function nodeLink(name) {
  const q = /\s/.test(name) ? `node="${name}"` : `node=${name}`;
  return html`<${Link} to=${{ q }}>${text(name)}<//>`;
}

// Shows the commands in a message, which are between backticks, as code.
export const withCode = (message) => message.split("`").map((part, at) => (at % 2 ? html`<code>${part}</code>` : part));

export const tag = (kind) => html`<span class="tag">${words(kind)}</span> `;

export const Field = ({ label, children, ...input }) =>
  html`<label class="field">${label}${children ?? html`<input autocomplete="off" ...${input} />`}</label>`;

// Returns a submit handler, which passes on the fields that are not empty, and the form.
export const onFields = (then) => (event) => {
  event.preventDefault();
  const fields = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
  then(Object.fromEntries(fields.filter(([, value]) => value)), event.target);
};

export function Toolbar({ data, total, noun, children }) {
  const { q = "", card, node } = state.url;
  const isFiltered = Boolean(q || card || node);
  function clear() {
    refine({ q: "", card: "", node: "" });
    document.getElementById("search").focus();
  }
  const all = counted(total ?? data.matching, noun);
  return html`
    <div class="toolbar">
      <input id="search" type="search" maxlength="200" autocomplete="off" spellcheck=${false} value=${q}
             aria-label="Filter" aria-keyshortcuts="/" placeholder="Filter by node, label, model, user, job or state"
             onInput=${({ target }) => refine({ q: target.value }, DEBOUNCE_MS)} />
      ${isFiltered && html`<button type="button" onClick=${clear}>Clear filter</button>`}
      <p id="matching" class="quiet" role="status">
        ${isFiltered && total !== undefined ? `Matching: ${number(data.matching)} of ${all}` : all}
        ${q && !data.matching && ". Words match whole: add * to match a part, as in gpu-1*."}
      </p>
      ${children}
      <${Pager} data=${data} />
    </div>`;
}

export function Pager({ data: { page, pages } }) {
  function turn(to) {
    if (to < 1 || to > pages) return;
    refine({ page: to > 1 && to });
    document.querySelector("main").scrollIntoView({ block: "nearest" });
  }
  // Not the `disabled` attribute, which would take the focus from the button.
  return (
    pages > 1 &&
    html`
    <nav class="pager" aria-label="Pages">
      <button type="button" aria-disabled=${page === 1} onClick=${() => turn(page - 1)}>Previous</button>
      <span>Page ${page} of ${pages}</span>
      <button type="button" aria-disabled=${page === pages} onClick=${() => turn(page + 1)}>Next</button>
    </nav>`
  );
}

export const Days = ({ choices, chosen }) => html`
  <div class="choices" role="group" aria-label="Days">
    ${choices.map(
      (days) => html`
      <button type="button" aria-pressed=${days === chosen} onClick=${() => refine({ days })}>${counted(days, "day")}</button>`,
    )}
  </div>`;

// Each column is { title, cell, sort }. On a phone a row becomes a card, in which each cell has its title.
export function Table({ label, columns, rows, keyOf, sortedBy }) {
  const heading = ({ title, sort }) => {
    if (!sort) return html`<th scope="col" class="unsorted">${title}</th>`;
    const order = { [sort]: "ascending", [`-${sort}`]: "descending" }[sortedBy];
    const choose = () => refine({ sort: order === "ascending" ? `-${sort}` : sort });
    return html`<th scope="col" aria-sort=${order}><button type="button" onClick=${choose}>${title}</button></th>`;
  };
  const row = (each) => html`
    <tr key=${keyOf(each)}>
      ${columns.map(({ title, cell }) => html`<td data-title=${title}><div>${cell(each)}</div></td>`)}
    </tr>`;
  return (
    rows.length > 0 &&
    html`
    <table class="list" aria-label=${label}>
      <thead><tr>${columns.map(heading)}</tr></thead>
      <tbody>${rows.map(row)}</tbody>
    </table>`
  );
}

const subjectOf = ({ kind, subject, node, gpu }) =>
  joined(gpu || kind === "drain" ? [node, gpu] : [kind, subject !== kind && subject], " ");

export function Events({ title, events, now }) {
  const line = ({ id, time, action, lease, actor, reason, ...about }) => html`
    <li key=${id}>
      <span class="quiet">${fromNow(Math.min(now, Date.parse(time) / 1000), now)}</span>
      <span>
        ${lease ? leaseLink(lease) : html`<b>${text(subjectOf(about))}</b>`}
        ${` ${words(action)}`}${actor && html` by ${text(actor)}`}
        ${reason && html`<span class="quiet">: ${text(reason)}</span>`}
      </span>
    </li>`;
  return (
    events.length > 0 &&
    html`
    <section class="panel"><h2>${title}</h2><ol id="events">${events.map(line)}</ol></section>`
  );
}
