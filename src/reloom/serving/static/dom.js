// Helpers for the document. Text from the user or the server is only ever set as text, never as markup.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

// The second click of a double click may land on a button that the first has just put there.
export function onSingleClick(element, act) {
  element.addEventListener("click", (event) => {
    event.preventDefault();
    if (event.detail < 2) act(event);
  });
}

// The one line above the message box. `remedy` is {label, act}, for a button beside it.
export function showNotice(text = "", { isError = false, remedy = null } = {}) {
  byId("alert").textContent = isError ? text : "";
  byId("status").textContent = isError ? "" : text;
  byId("notice").className = text && (isError ? "shown error" : "shown");
  Object.assign(byId("remedy"), { hidden: !remedy, textContent: remedy?.label ?? "", onclick: () => remedy.act() });
}

export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP from another machine, as on a phone, has only the older way.
  const focused = document.activeElement;
  const holder = Object.assign(document.createElement("textarea"), { value: text, readOnly: true });
  Object.assign(holder.style, { position: "fixed", top: 0, opacity: 0 });
  document.body.append(holder);
  holder.select();
  const isCopied = document.execCommand("copy");
  holder.remove();
  focused.focus();
  if (!isCopied) throw new Error("The browser refused to copy.");
}
