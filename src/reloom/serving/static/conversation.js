// One model's conversation, and its place in the browser's storage.
//
// An exchange is {question, answers, shown}: a retry adds an answer, and `shown` is the index of the one that counts.
// An answer is {text, reasoning, ending, tokens, seconds, promptWasCut}. Its ending is the server's finish reason,
// "stopped", or "cut", which it has from the start so that one saved halfway never looks finished.

export function read(area, name) {
  try {
    return JSON.parse(window[area].getItem(name));
  } catch {
    return null; // Storage is turned off, or holds something else.
  }
}

export function write(area, name, value) {
  try {
    window[area].setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export const storageNameOf = (model) => `reloom ${location.pathname} ${model.mode} ${model.name}`;
export const shownAnswer = (exchange) => exchange.answers[exchange.shown];

const isExchange = (value) =>
  typeof value?.question === "string" &&
  Array.isArray(value.answers) &&
  value.answers.every((answer) => typeof answer?.text === "string") &&
  Number.isInteger(value.shown) &&
  value.shown in value.answers;

export class Conversation {
  // A tab keeps its own copy, so that two tabs do not overwrite each other. A new tab takes the latest of any.
  constructor(model) {
    this.isText = model.mode === "text";
    this.storageName = storageNameOf(model);
    const saved = read("sessionStorage", this.storageName) ?? read("localStorage", this.storageName);
    this.exchanges = Array.isArray(saved?.exchanges) ? saved.exchanges.filter(isExchange) : [];
    this.settings = { ...saved?.settings };
    this.draft = typeof saved?.draft === "string" ? saved.draft : "";
    this.lastSaved = JSON.stringify(saved);
    write("sessionStorage", this.storageName, saved ?? {});
  }

  // Returns whether a reload would find it. A tab that has not changed leaves the latest copy alone.
  save() {
    const state = { exchanges: this.exchanges, settings: this.settings, draft: this.draft };
    const text = JSON.stringify(state);
    if (text === this.lastSaved) return true;
    this.lastSaved = text;
    write("localStorage", this.storageName, state);
    if (!write("sessionStorage", this.storageName, state)) this.lastSaved = null;
    return this.lastSaved !== null;
  }

  // What to send for the last exchange. `begun` is the part of a continuation that is already written.
  prompt(system, begun) {
    const { question } = this.exchanges.at(-1);
    if (this.isText) return { prompt: question + begun };
    // Chat templates need questions and answers to alternate, so a question without an answer is left out.
    const earlier = this.exchanges.slice(0, -1).filter((exchange) => shownAnswer(exchange).text.trim());
    const turns = earlier.flatMap((exchange) => [
      { role: "user", content: exchange.question },
      { role: "assistant", content: shownAnswer(exchange).text },
    ]);
    const opening = system.trim() ? [{ role: "system", content: system }] : [];
    return { messages: [...opening, ...turns, { role: "user", content: question }] };
  }
}
