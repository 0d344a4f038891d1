// The settings panel. Its values are kept as typed, and checked when they are needed.

import { Failure } from "./client.js";
import { byId, fromTemplate, showPanel } from "./dom.js";

const whole = (least) => (value) => Number.isSafeInteger(value) && value >= least;
const NUMBERS = [
  { name: "temperature", label: "Temperature", hint: "Higher is more varied. 0 is greedy.", rule: "a number, 0 or more", holds: (value) => value >= 0 },
  { name: "max_tokens", label: "Max tokens", hint: "The longest that an answer may be.", rule: "a whole number, 1 or more", holds: whole(1) },
  { name: "top_p", label: "Top-p", hint: "Keeps this share of the probability. 1 is off.", rule: "a number from 0 to 1", holds: (value) => value >= 0 && value <= 1 },
  { name: "top_k", label: "Top-k", hint: "Keeps this many tokens. 0 is off.", rule: "a whole number, 0 or more", holds: whole(0) },
  { name: "repetition_penalty", label: "Repetition penalty", hint: "Above 1 repeats less.", rule: "a number above 0", holds: (value) => value > 0 },
  { name: "seed", label: "Seed", hint: "Fixes the random choices.", rule: "a whole number of up to 15 digits", holds: Number.isSafeInteger },
];
const NAMES = ["system", "tools", ...NUMBERS.map(({ name }) => name)];

export const has = (name) => NAMES.includes(name);
export const typed = () => Object.fromEntries(NAMES.map((name) => [name, byId(name).value]));

export function fill(values) {
  for (const name of NAMES) byId(name).value = typeof values[name] === "string" ? values[name] : "";
  NUMBERS.forEach(check);
  byId("tools").removeAttribute("aria-invalid");
}

export function showDefaults(model) {
  byId("system-field").hidden = byId("tools-field").hidden = model.mode === "text";
  byId("system").placeholder = model.system ?? "None";
  for (const { name } of NUMBERS) byId(name).placeholder = model.defaults[name] ?? (name === "seed" ? "Random" : "Default");
}

// The fields that are filled in, as the request takes them.
export function sampling() {
  const wrong = NUMBERS.find((field) => !check(field));
  if (wrong) throw new Failure(`${wrong.label} must be ${wrong.rule}.`, { param: wrong.name });
  return Object.fromEntries(NUMBERS.map(({ name }) => [name, numberIn(name)]).filter(([, value]) => value !== null));
}

export function tools() {
  if (!byId("tools").value.trim()) return undefined;
  try {
    const list = JSON.parse(byId("tools").value);
    if (list.every((tool) => typeof tool.function.name === "string")) return list.length ? list : undefined;
  } catch {
    // One message serves for every way of being wrong.
  }
  throw new Failure('Tools must be a JSON list, such as [{"type": "function", "function": {"name": "get_time"}}].', { param: "tools" });
}

// Takes the user to the field that an error names.
export function pointTo(name) {
  showPanel("settings");
  byId(name).setAttribute("aria-invalid", true);
  byId(name).focus({ preventScroll: true });
  byId(name).scrollIntoView({ block: "nearest" });
}

// Some phones offer only a decimal comma. In a whole number a comma groups thousands, and is refused.
function numberIn(name) {
  const text = byId(name).value.trim();
  return text ? Number(byId(name).inputMode === "decimal" ? text.replace(",", ".") : text) : null;
}

function check({ name, hint, rule, holds }) {
  const value = numberIn(name);
  const isValid = value === null || (Number.isFinite(value) && holds(value));
  byId(name).setAttribute("aria-invalid", !isValid);
  byId(`${name}-hint`).textContent = isValid ? hint : `Give ${rule}.`;
  return isValid;
}

export function start(onChange) {
  for (const field of NUMBERS) {
    const element = fromTemplate("field");
    const [label, input, hint] = element.children;
    Object.assign(label, { htmlFor: field.name, textContent: field.label });
    Object.assign(input, { id: field.name, inputMode: field.rule.includes("whole") ? "numeric" : "decimal" });
    hint.id = `${field.name}-hint`;
    input.setAttribute("aria-describedby", hint.id);
    input.addEventListener("input", () => check(field));
    byId("fields").append(element);
  }
  fill({});
  byId("settings").addEventListener("input", onChange);
  byId("tools").addEventListener("input", () => byId("tools").removeAttribute("aria-invalid"));
  byId("reset").addEventListener("click", () => {
    fill({});
    onChange();
  });
}
