// Keeps the token in this tab's session storage. A cookie would also be sent with other sites' calls.

import { byId } from "./elements.js";

const KEY = "promalloc-token";

function stored() {
  try {
    return sessionStorage.getItem(KEY);
  } catch {
    return null; // a browser that blocks cookies blocks this as well
  }
}

let token = stored();

export const authorization = () => (token ? { Authorization: `Bearer ${token}` } : {});

export function askForToken(needed) {
  byId("sign-in").hidden = !needed;
  byId("sign-out").hidden = needed || !token;
  if (needed) byId("token").focus();
}

export function onSignIn(then) {
  byId("sign-in").addEventListener("submit", (event) => {
    event.preventDefault();
    token = byId("token").value.trim();
    byId("token").value = "";
    then();
    sessionStorage.setItem(KEY, token);
  });
  byId("sign-out").addEventListener("click", () => {
    location.reload();
    sessionStorage.removeItem(KEY);
  });
}
