// The buttons that change something. Each is shown only to a role that may use it, and the allocator checks
// that again. Whatever ends work asks first.

import { call, path } from "./api.js";
import { counted, when } from "./format.js";
import { Field, html, onFields, text } from "./parts.js";
import { refresh, state, update } from "./state.js";

// With no caller, the allocator has no tokens, and everyone may do everything.
const hasRole = (...roles) => !state.summary.caller || roles.includes(state.summary.caller.role);
const isAdmin = () => hasRole("admin");
const mayChange = (user) => isAdmin() || (mayRequest() && state.summary.caller.user === user);

export const mayRequest = () => hasRole("user", "admin");

let isBusy = false;

// Makes a call, and says what came of it: `describe` words its reply. Resolves to the reply, if there is one.
export async function act(request, describe) {
  if (isBusy) return;
  isBusy = true;
  const { reply, problem } = await call(...request);
  isBusy = false;
  const unknown = problem && !problem.code ? " It may or may not have been done." : "";
  update({ outcome: { failed: Boolean(problem), text: problem ? problem.detail + unknown : describe(reply) } });
  refresh();
  return reply;
}

// The second click of a double click is ignored, since another row may have moved under the pointer by then.
const button = (label, subject, run) =>
  html`
  <button type="button" aria-label="${label} ${subject}" onClick=${({ detail }) => detail > 1 || run()}>
    ${label}
  </button>`;

const ask = (question) => () => update({ question });

export function Dialog({ question: { title, warning, fields, confirm, run } }) {
  const close = () => document.querySelector("dialog").close();
  const answer = onFields((given) => {
    close();
    run(given);
  });
  return html`
    <dialog aria-labelledby="question" ref=${open} onClose=${() => update({ question: undefined })}>
      <form onSubmit=${answer}>
        <h2 id="question">${title}</h2>
        <p>${warning}</p>
        ${fields}
        <div class="actions">
          <button type="button" autofocus onClick=${close}>Go back</button>
          <button class="danger">${confirm}</button>
        </div>
      </form>
    </dialog>`;
}

const open = (dialog) => dialog && queueMicrotask(() => dialog.showModal()); // once it is in the document

const reasonField = html`<${Field} label="Reason (optional)" name="reason" maxlength="200" />`;

export function LeaseActions({ lease: { lease, user, job, state: leaseState, gpus, end: endsAt } }) {
  if (!mayChange(user) || !["queued", "active", "orphaned"].includes(leaseState)) return null;
  const isQueued = leaseState === "queued";
  const verb = isQueued ? "Cancel" : "Release";
  const renew = () =>
    act(
      ["POST", path("leases", lease, "renew")],
      (reply) => `Lease ${lease} is renewed until ${when(reply.expires_at, state.summary.now)}.`,
    );
  const end = ask({
    title: html`${verb} lease ${lease} of ${text(user)}${job && html` (${text(job)})`}?`,
    warning: isQueued
      ? "It loses its place in the queue."
      : `The job loses ${gpus ? `its ${counted(gpus, "GPU")}` : "what it was granted"}. ` +
        "If promalloc started it, it is stopped, and work that it has not saved is lost.",
    fields: reasonField,
    confirm: `${verb} the lease`,
    run(given) {
      const query = new URLSearchParams({ ...given, if_queued: isQueued }); // it may start while the question is open
      act(["DELETE", `${path("leases", lease)}?${query}`], (reply) => `Lease ${lease} is ${reply.state}.`);
    },
  });
  const isOutOfTime = endsAt <= state.summary.now;
  return html`<div class="actions">${!isOutOfTime && button("Renew", lease, renew)}${button(verb, lease, end)}</div>`;
}

export function ReservationActions({ booked: { reservation, user } }) {
  const cancel = ask({
    title: html`Cancel reservation ${reservation} of ${text(user)}?`,
    warning: "Others may then take its GPUs. The jobs that run in it go on.",
    confirm: "Cancel the reservation",
    run: () => act(["DELETE", path("reservations", reservation)], () => `Reservation ${reservation} is cancelled.`),
  });
  return mayChange(user) && button("Cancel", `reservation ${reservation}`, cancel);
}

// A single GPU can only be drained now, and until it is undrained.
function allowTimesForWholeNode({ target: { form, value } }) {
  form.elements.at.disabled = form.elements.duration.disabled = Boolean(value);
}

export function NodeActions({ node: { name, is_drained: isDrained, planned_maintenance: planned, gpus } }) {
  if (!isAdmin()) return null;
  const route = path("nodes", name, "drain");
  const whole = gpus.filter((gpu) => !gpu.slice);
  const drain = ask({
    title: html`Drain ${text(name)}?`,
    warning: "It gets no new work. The jobs on it go on, but planned maintenance tells preemptible ones to leave.",
    fields: html`
      ${reasonField}
      <${Field} label="What">
        <select name="gpu" onChange=${allowTimesForWholeNode}>
          <option value="">The whole node</option>
          ${whole.map((gpu) => html`<option value=${gpu.uuid}>Only GPU ${gpu.index}</option>`)}
        </select>
      <//>
      <${Field} label="From (now, if empty)" name="at" type="datetime-local" />
      <${Field} label="For (until undrained, if empty)" name="duration" placeholder="4h" />`,
    confirm: "Drain",
    run: ({ at, ...given }) =>
      act(["POST", route, { ...given, at: at && new Date(at).toISOString() }], () =>
        at ? `Maintenance is planned for ${name}.` : `${given.gpu ? "One GPU of " : ""}${name} is drained.`,
      ),
  });
  const undrain = (query) => () => act(["DELETE", route + query], (node) => `${name} is now ${node.state}.`);
  const cancelMaintenance = ask({
    title: html`Cancel all maintenance that is planned for ${text(name)}?`,
    warning: `It begins at: ${planned.map((start) => when(start, state.summary.now)).join("; ")}.`,
    confirm: "Cancel the maintenance",
    run: () => act(["DELETE", route], () => `No maintenance is planned for ${name}.`),
  });
  const undrainGpu = (gpu) =>
    button(`Undrain GPU ${gpu.index}`, `of ${name}`, undrain(`?${new URLSearchParams({ gpu: gpu.uuid })}`));
  return html`
    <div class="actions">
      ${isDrained ? button("Undrain", name, undrain("")) : button("Drain", name, drain)}
      ${!isDrained && planned.length > 0 && button("Cancel maintenance", `of ${name}`, cancelMaintenance)}
      ${whole.filter((gpu) => gpu.drain !== undefined).map(undrainGpu)}
    </div>`;
}

export function NewcomerActions({ address }) {
  const decide = (verb) => () =>
    act(["POST", path("newcomers", address, verb)], (reply) => `${reply.node} is ${reply.state}.`);
  return (
    isAdmin() &&
    html`
      <div class="actions">
        ${button("Accept", address, decide("accept"))}${button("Reject", address, decide("reject"))}
      </div>`
  );
}
