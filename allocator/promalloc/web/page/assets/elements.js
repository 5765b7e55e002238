// Builds and updates the DOM. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) made.setAttribute(name, value);
  }
  made.append(...children.filter(Boolean));
  return made;
}

// Sets an element's children, but keeps those that are unchanged, so that a text selection survives and
// a screen reader announces only what changed.
export function fill(parent, ...children) {
  const wanted = children.filter(Boolean).map((each) => (each instanceof Node ? each : new Text(each)));
  const present = [...parent.childNodes];
  wanted.forEach((child, at) => {
    if (!present[at]) parent.append(child);
    else if (!child.isEqualNode(present[at])) present[at].replaceWith(child);
  });
  for (const extra of present.slice(wanted.length)) extra.remove();
}

// Sets an element's children to existing nodes. One that stays is not moved, since it would lose the focus.
export function arrange(parent, children) {
  const staying = new Set(children);
  for (const child of [...parent.children]) if (!staying.has(child)) child.remove();
  children.forEach((child, at) => {
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null);
  });
}
