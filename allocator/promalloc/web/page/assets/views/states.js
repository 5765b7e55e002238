// Says in words what each state means, and gives each state of a GPU its mark.

export const GPU_STATES = {
  free: { mark: "F", meaning: "Unused, and not set aside now" },
  leased: { mark: "L", meaning: "One lease has all of it" },
  shared: { mark: "S", meaning: "One or more leases have parts of it" },
  held: { mark: "H", meaning: "Unused, but held for a waiting job. A job that ends in time may use it first" },
  reserved: { mark: "R", meaning: "Unused, but its reservation has begun" },
  kept: { mark: "K", meaning: "Unused, but the rules keep it for certain jobs" },
  foreign: { mark: "O", meaning: "Used by other processes, which belong to no lease" },
  settling: { mark: "~", meaning: "Its lease has ended, and no reading has shown it empty yet" },
  faulty: { mark: "!", meaning: "The exporter reports a fault" },
  drained: { mark: "D", meaning: "Taken out of service" },
  unavailable: { mark: "–", meaning: "Unused, but its node takes no new work now, or its compute mode is prohibited" },
  unknown: { mark: "?", meaning: "No fresh, usable reading" },
};

// These come on top of a state, so they are not part of the states' total.
export const GPU_FLAGS = {
  idle: { mark: "I", meaning: "Leased, but nothing runs on it" },
  parked: { mark: "P", meaning: "A job holds its memory, with no load" },
  missing: { mark: "×", meaning: "Its node no longer lists it, or it gives no readings" },
};

export const NODE_STATES = {
  ready: "It gets new work",
  draining: "It gets no new work, and still has leases",
  maintenance: "It gets no new work, and has no lease",
  flapping: "It was down a moment ago, and must stay up before it gets work",
  unreachable: "It is scraped, but its address does not answer",
  stale: "Its readings are too old, or incomplete",
  down: "Its scrape fails",
  lost: "It is no longer a scrape target",
  provisioning: "It has never given a complete scrape",
};
