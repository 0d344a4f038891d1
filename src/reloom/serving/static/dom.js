// Helpers for the document. Text from the user or the server is only ever set as text, never as markup.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

// Adds to the text where it can, so that a selection outlasts the change.
export function setText(node, text) {
  const old = node.textContent;
  if (text === old) return;
  if (old && text.startsWith(old)) (node.firstChild ?? node).appendData(text.slice(old.length));
  else node.textContent = text;
}

// Gives `parent` a child for each item, and keeps those that it has, so that the focus outlasts the change.
export function drawEach(parent, template, items, drawOne) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  items.forEach((item, index) => drawOne(parent.children[index] ?? parent.appendChild(fromTemplate(template)), item, index));
}

let focused = null;
let cameByKeyboard = false;
document.addEventListener("focusin", ({ target }) => ([focused, cameByKeyboard] = [target, target.matches("button:focus-visible")]));

// A keyboard must not be left on a control that has just gone. On a phone, the box would bring up its keys.
export function keepFocus() {
  const isGone = focused && (focused.disabled || !focused.getClientRects().length || getComputedStyle(focused).visibility === "hidden");
  if (isGone && (hasKeyboard() || cameByKeyboard)) byId("message").focus();
}

// The second click of a double click may land on a button that the first has just put there.
export function onSingleClick(element, act) {
  element.addEventListener("click", (event) => {
    event.preventDefault();
    if (event.detail < 2) act(event);
  });
}

// The one line above the message box. `remedy` is {label, act}, for a button beside it.
export function showNotice(text = "", { isError = false, remedy = null } = {}) {
  setText(byId("alert"), isError ? text : "");
  setText(byId("status"), isError ? "" : text);
  byId("notice").className = text && (isError ? "shown error" : "shown");
  Object.assign(byId("remedy"), { hidden: !remedy, textContent: remedy?.label ?? "", onclick: () => remedy.act() });
  keepFocus();
}

const panels = () => [...document.querySelectorAll(".panel")];
export const openPanel = () => panels().find((panel) => !panel.hidden)?.id;
export const isCovered = () => getComputedStyle(byId("scroller")).visibility === "hidden";

// Shows the panel with this id, or none.
export function showPanel(id = null) {
  for (const panel of panels()) {
    const opener = byId(`open-${panel.id}`);
    if (panel.id !== id && panel.contains(document.activeElement)) (hasKeyboard() ? byId("message") : opener).focus();
    panel.hidden = panel.id !== id;
    opener.setAttribute("aria-expanded", !panel.hidden);
  }
}

export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP from another machine, as on a phone, has only the older way.
  const before = document.activeElement;
  const holder = Object.assign(document.createElement("textarea"), { value: text, readOnly: true });
  Object.assign(holder.style, { position: "fixed", top: 0, opacity: 0 });
  document.body.append(holder);
  holder.select();
  const isCopied = document.execCommand("copy");
  holder.remove();
  focused = null;
  before.focus();
  if (!isCopied) throw new Error("The browser refused to copy.");
}
