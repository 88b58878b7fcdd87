// Builds elements, and updates the page in place. Strings always become text nodes, never markup.

/** @typedef {string | Node | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => void)>} Attributes */

const SVG_TAGS = ["svg", "path", "rect"];
const HANDLERS = [
  "onclick",
  "onkeydown",
  "onfocus",
  "onblur",
  "onpointerdown",
  "onpointermove",
  "onpointerleave",
];

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} tag @param {Attributes} attributes @param {...Child} children */
export function element(tag, attributes, ...children) {
  const made = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) Reflect.set(made, name, value);
    else if (value === true) made.setAttribute(name, "");
    else if (value !== false && value != null) made.setAttribute(name, String(value));
  }
  for (const child of children) if (child) made.append(child);
  return made;
}

/** @param {string} label @param {() => void} onclick @param {Attributes} [attributes] */
export const button = (label, onclick, attributes) =>
  element("button", { type: "button", "data-key": label, onclick, ...attributes }, label);

/** @param {"info" | "good" | "warning" | "bad"} tone @param {...Child} children */
export const notice = (tone, ...children) => element("p", { class: `notice ${tone}` }, ...children);

/**
 * Makes `parent` show `children`, keeping each node that it already has for one of them. So focus,
 * selected text and a click in progress all outlast a refresh. Siblings that can come, go or change
 * places need an `id` or a `data-key`.
 * @param {Element} parent @param {...Child} children
 */
export function show(parent, ...children) {
  const focused = document.activeElement;
  const surroundings = parent.contains(focused) ? focused?.parentElement?.closest("[tabindex]") : null;
  updateChildren(parent, element("div", {}, ...children));
  // When the focused row has left its list, the keyboard carries on from that list.
  if (!focused?.isConnected && surroundings instanceof HTMLElement)
    surroundings.focus({ preventScroll: true });
}

/** @param {Element} parent @param {Element} model */
function updateChildren(parent, model) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of parent.childNodes)
    spare.set(identity(node), [...(spare.get(identity(node)) ?? []), node]);
  const wanted = [...model.childNodes].map((next) => {
    const kept = spare.get(identity(next))?.shift();
    if (kept) update(kept, next);
    return kept ?? next;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  arrange(parent, wanted);
}

/** @param {Node} node */
const identity = (node) =>
  node instanceof Element ? `${node.tagName} ${node.id} ${node.getAttribute("data-key")}` : node.nodeName;

/** @param {ChildNode} node @param {ChildNode} model */
function update(node, model) {
  if (node instanceof Element && model instanceof Element) {
    for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of model.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    for (const name of HANDLERS) Reflect.set(node, name, Reflect.get(model, name));
    updateChildren(node, model);
  } else if (node.nodeValue !== model.nodeValue) {
    // Text that is selected stays as it is, unless it is a status, which must never be out of date.
    const isStatus = node.parentElement?.closest("[role=status], [role=alert]");
    if (isStatus || !isSelected(node)) node.nodeValue = model.nodeValue;
  }
}

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection?.type === "Range" && selection.getRangeAt(0).intersectsNode(node);
}

/**
 * Puts `nodes` in order. Moving a node takes its focus and selection away, so the others move around
 * those that are in use.
 * @param {Element} parent @param {ChildNode[]} nodes
 */
function arrange(parent, nodes) {
  if (nodes.every((node, index) => parent.childNodes[index] === node)) return;
  const inUse = nodes.filter((node) => node.contains(document.activeElement) || isSelected(node));
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || inUse.includes(node)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}
