// Formats states and amounts.

export const GPU_STATES = {
  free: { mark: "F", meaning: "Can be granted whole" },
  leased: { mark: "L", meaning: "Held whole by one lease" },
  shared: { mark: "S", meaning: "Held in part by one or more leases" },
  idle: { mark: "I", meaning: "Leased, but unused for longer than a job takes to start" },
  foreign: { mark: "O", meaning: "Used by other processes, which belong to no lease" },
  settling: { mark: "~", meaning: "Its lease has ended, and no reading has shown it empty yet" },
  faulty: { mark: "!", meaning: "The exporter reports a fault" },
  drained: { mark: "D", meaning: "Taken out of service" },
  unavailable: { mark: "–", meaning: "Unused, but its node takes no new work, or its compute mode is prohibited" },
  unknown: { mark: "?", meaning: "No fresh, usable reading" },
};

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

export const number = (amount) => NUMBERS.format(amount);

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// Formats two sizes in the unit that suits the second, such as ["12", "80 GiB"].
export function sizes(part, whole) {
  const [unit, name] = whole >= 2 ** 42 ? [2 ** 40, "TiB"] : [2 ** 30, "GiB"];
  const scaled = (bytes) => number(bytes / unit >= 100 ? Math.round(bytes / unit) : bytes / unit);
  return [scaled(part), `${scaled(whole)} ${name}`];
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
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
