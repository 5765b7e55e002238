// Formats amounts and times. A time is in seconds since 1970, or is a text from the API.

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const CLOCK = { hour: "2-digit", minute: "2-digit" };
const TIMES = new Intl.DateTimeFormat(undefined, CLOCK);
const DAYS_AND_TIMES = new Intl.DateTimeFormat(undefined, {
  weekday: "short",
  day: "numeric",
  month: "short",
  ...CLOCK,
});

export function number(amount) {
  if (amount > 0 && amount < 0.01) return "under 0.01";
  return NUMBERS.format(amount >= 100 ? Math.round(amount) : amount);
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const percent = (share) => `${Math.round(share * 100)}%`;

export const shortModel = (model) => model.replace(/^NVIDIA /, "");

export const words = (name) => name.replaceAll("_", " ");

// Words a kind of trouble or waste as something that a lease has. An intruder is someone else.
export const leaseProblem = (kind) => (kind === "intruder" ? "has an intruder" : words(kind));

export const joined = (parts, between = ", ") => parts.filter(Boolean).join(between);

// Formats two sizes in the unit that suits the second, such as ["12", "80 GiB"].
export function sizes(part, whole) {
  const [unit, name] = whole >= 2 ** 42 ? [2 ** 40, "TiB"] : [2 ** 30, "GiB"];
  const scaled = (bytes) => number(Math.round((10 * bytes) / unit) / 10);
  return [scaled(part), `${scaled(whole)} ${name}`];
}

export const size = (bytes) => sizes(bytes, bytes)[1];

export function duration(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

export const secondsOf = (time) => (typeof time === "string" ? Date.parse(time) / 1000 : time);

// Formats a time in the browser's zone, with its day unless that is today.
export function when(time, now) {
  const [date, today] = [time, now].map((each) => new Date(secondsOf(each) * 1000));
  return (date.toDateString() === today.toDateString() ? TIMES : DAYS_AND_TIMES).format(date);
}

export function fromNow(time, now) {
  const ahead = secondsOf(time) - now;
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

export const whenAndFromNow = (time, now) => `${when(time, now)} (${fromNow(time, now)})`;

// Says when a running lease ends, in words that follow its name.
export function ending({ end, expires, state, told_to_leave: toldToLeave }, now) {
  if (toldToLeave) return `must leave by ${when(end, now)}`;
  if (end) return `${end > now ? "ends by" : "was to end by"} ${when(end, now)}`;
  return state === "orphaned" ? "no time limit" : `no time limit, renewed until ${when(expires, now)}`;
}

// Formats [0, 1, 2, 5] as "0–2, 5".
export function ranges(indices) {
  const runs = [];
  for (const index of new Set(indices)) {
    if (runs.at(-1)?.[1] === index - 1) runs.at(-1)[1] = index;
    else runs.push([index, index]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
}
