// One model's conversations in the browser's storage, and the one that this tab shows.
//
// Each conversation is an item of its own in localStorage. A tab's place, {id, settings, draft}, is in its
// sessionStorage, and the latest of any tab is in localStorage, for a new tab.

import { contextAfter } from "./conversation.js";

function attempt(act, otherwise) {
  try {
    return act();
  } catch {
    return otherwise; // Storage is full or turned off, or holds something else.
  }
}

const stored = (name) => attempt(() => localStorage.getItem(name), null);
export const read = (area, name) => attempt(() => JSON.parse(window[area].getItem(name)), null);
export const write = (area, name, value) => attempt(() => !window[area].setItem(name, JSON.stringify(value)), false);
export const storageNameOf = (model) => `reloom ${location.pathname} ${model.mode} ${model.name}`;

const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
const isExchange = (value) =>
  typeof value?.question === "string" &&
  Array.isArray(value.answers) &&
  value.answers.every((answer) => typeof answer?.text === "string") &&
  Number.isInteger(value.shown) &&
  value.shown in value.answers;
const exchangesIn = (item) => (Array.isArray(item?.exchanges) ? item.exchanges.filter(isExchange) : []);

export class Conversations {
  #prefix;
  #seen; // The shown conversation's item, as this tab last read or wrote it.
  #saved; // Its exchanges at that time.
  #savedPlace;
  #unstored = new Map(); // By id, those that there is no room for, each with its `seen`. They last until a reload.

  constructor(model) {
    this.isText = model.mode === "text";
    this.storageName = storageNameOf(model);
    this.#prefix = `${this.storageName}\n`;
    const [latest, own] = ["localStorage", "sessionStorage"].map((area) => this.#upgraded(area));
    const place = own ?? latest;
    this.settings = { ...place?.settings };
    this.draft = typeof place?.draft === "string" ? place.draft : "";
    this.open(place?.id);
    if (!this.exchanges.length) this.exchanges = exchangesIn(place);
    this.#savedPlace = JSON.stringify(this.#place());
    if (!own) write("sessionStorage", this.storageName, this.#place());
  }

  // Earlier releases kept a single conversation, in the place itself. It stays there unless there is room to move it.
  #upgraded(area) {
    const place = read(area, this.storageName);
    const exchanges = exchangesIn(place);
    if (!exchanges.length) return place;
    exchanges.forEach(({ answers }, index) => {
      for (const answer of answers) answer.context = contextAfter(exchanges.slice(0, index), String(place.settings?.system ?? ""));
    });
    const id = this.all().find((other) => JSON.stringify(other.exchanges) === JSON.stringify(exchanges))?.id ?? newId();
    if (!this.#put({ id, exchanges })) return place;
    const moved = { id, settings: place.settings, draft: place.draft };
    write(area, this.storageName, moved);
    return moved;
  }

  #place() {
    return { id: this.id, settings: this.settings, draft: this.draft };
  }

  // Without an id, it starts a new one.
  open(id) {
    const [held, kept] = [this.#unstored.get(id), exchangesIn(read("localStorage", this.#prefix + id))];
    this.#seen = held ? held.seen : stored(this.#prefix + id);
    this.id = held || this.#seen ? id : newId();
    this.exchanges = held?.exchanges ?? kept;
    this.#saved = JSON.stringify(kept);
  }

  // Takes up what another tab has done to the shown conversation, unless this one has changes of its own.
  refresh() {
    if (stored(this.#prefix + this.id) !== this.#seen && JSON.stringify(this.exchanges) === this.#saved) this.open(this.id);
  }

  // The newest first, as this tab has them, even if they could not be saved.
  all() {
    const names = attempt(() => Object.keys(localStorage), []).filter((name) => name.startsWith(this.#prefix));
    const items = new Map(names.map((name) => [name.slice(this.#prefix.length), read("localStorage", name)]));
    for (const [id, held] of this.#unstored) items.set(id, held);
    if (JSON.stringify(this.exchanges) !== this.#saved) items.set(this.id, { exchanges: this.exchanges, updated: Date.now() });
    return [...items]
      .map(([id, item]) => ({ id, exchanges: exchangesIn(item), updated: item?.updated }))
      .filter(({ exchanges }) => exchanges.length)
      .sort((one, other) => other.updated - one.updated);
  }

  #put({ id, exchanges, updated = Date.now() }) {
    if (exchanges.length) return write("localStorage", this.#prefix + id, { exchanges, updated });
    return attempt(() => !localStorage.removeItem(this.#prefix + id), true);
  }

  remove(id) {
    this.#put({ id, exchanges: [] });
    this.#unstored.delete(id);
  }

  // The next save stores it, if there is room.
  restore(removed) {
    this.#unstored.set(removed.id, { ...removed, seen: null });
  }

  // Returns whether a reload would find every conversation.
  save() {
    const text = JSON.stringify(this.exchanges);
    this.#unstored.delete(this.id);
    if (text !== this.#saved) {
      if (stored(this.#prefix + this.id) !== this.#seen) [this.id, this.#seen] = [newId(), null]; // Two tabs changed it: keep both.
      if (!this.#put(this)) {
        this.#unstored.set(this.id, { exchanges: this.exchanges, updated: Date.now(), seen: this.#seen });
        return false;
      }
      [this.#seen, this.#saved] = [stored(this.#prefix + this.id), text];
    }
    for (const [id, held] of this.#unstored) {
      if (this.#put({ ...held, id: stored(this.#prefix + id) === held.seen ? id : newId() })) this.#unstored.delete(id);
    }
    const place = this.#place();
    write("sessionStorage", this.storageName, place);
    if (JSON.stringify(place) !== this.#savedPlace) write("localStorage", this.storageName, place);
    this.#savedPlace = JSON.stringify(place);
    return !this.#unstored.size;
  }
}
