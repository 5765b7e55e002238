// Calls the allocator. The token is kept in this tab's session storage: a cookie would also be sent with
// other sites' calls.

const KEY = "promalloc-token";
const TIMEOUT_MS = 15000;

function storedToken() {
  try {
    return sessionStorage.getItem(KEY);
  } catch {
    return null; // a browser that blocks cookies blocks this as well
  }
}

let token = storedToken();

export const hasToken = () => Boolean(token);

export function setToken(secret) {
  token = secret;
  try {
    if (secret) sessionStorage.setItem(KEY, secret);
    else sessionStorage.removeItem(KEY);
  } catch {
    // The token then lasts until the page is reloaded.
  }
}

// Joins a path's parts, so that no name can add a part or a query of its own.
export const path = (...parts) => parts.map(encodeURIComponent).join("/");

// Resolves to { reply } or to { problem }, which always has a `detail`. It has a `code` if an allocator sent it.
export async function call(method, address, body) {
  const headers = {
    ...(token && { Authorization: `Bearer ${token}` }),
    ...(body && { "Content-Type": "application/json" }),
  };
  try {
    const options = { method, headers, body: body && JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(address, options);
    if (response.ok) return { reply: await response.json() };
    if (response.headers.get("Content-Type") === "application/problem+json") return { problem: await response.json() };
    return { problem: { detail: `The allocator's address answers with HTTP ${response.status}.` } };
  } catch {
    return { problem: { detail: "Cannot reach the allocator." } };
  }
}
