// Draws the conversation. Elements are updated in place, so that focus and a selection outlast a change.

import { shownAnswer } from "./conversation.js";
import { byId, fromTemplate } from "./dom.js";

const NOTES = { length: "Reached the token limit. Max tokens is in Settings.", stopped: "Stopped.", cut: "Cut off: this answer is incomplete." };
const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

// The view follows the text until the reader scrolls up, and again once they are back at the end.
scroller.addEventListener("scroll", () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  isFollowing = isAtEnd || (isFollowing && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
const keepUp = new ResizeObserver(() => {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
});
keepUp.observe(scroller);
keepUp.observe(byId("transcript"));

export function follow() {
  isFollowing = true;
}

export function introduce(model) {
  const isText = model.mode === "text";
  document.title = `${model.name} · Reloom`;
  document.body.classList.toggle("text", isText);
  byId("name").textContent = model.name;
  byId("greeting").textContent = `${isText ? "Write with" : "Talk to"} ${model.name}`;
  byId("about").textContent = isText ? "This model continues text. Write a beginning, and it carries on." : memoryOf(model);
  byId("message").placeholder = isText ? "Write a beginning" : "Write a message";
}

function memoryOf({ history }) {
  if (history === 0) return "This model answers each message on its own, without the earlier ones.";
  if (history === null) return "This model reads as much of the conversation as fits.";
  return `This model reads your message and ${history === 1 ? "the one" : `up to ${history}`} before it.`;
}

function setText(element, text) {
  const old = element.textContent;
  if (text === old) return;
  if (old && text.startsWith(old)) element.firstChild.appendData(text.slice(old.length));
  else element.textContent = text;
}

function noteOn(answer, isText) {
  const ending = isText && answer.ending === "length" ? "" : NOTES[answer.ending];
  const empty = answer.text.trim() ? "" : "The model ended without writing anything.";
  const cut = answer.promptWasCut ? `The model did not see the start of the ${isText ? "text" : "conversation"}: it is too long.` : "";
  return [ending ?? empty, cut].filter(Boolean).join(" ");
}

function drawExchange(element, exchange, { isText, isLast, isBusy }) {
  const part = (selector) => element.querySelector(selector);
  const button = (action) => part(`[data-action=${action}]`);
  const answer = shownAnswer(exchange);
  element.setAttribute("aria-busy", isBusy);
  part(".question").hidden = isText;
  setText(part(".question"), isText ? "" : exchange.question);
  setText(part(".beginning"), isText ? exchange.question : "");
  setText(part(".reasoning"), String(answer.reasoning ?? ""));
  setText(part(".answer"), answer.text);
  setText(part(".note"), isBusy ? "" : noteOn(answer, isText));
  part(".note").classList.toggle("unfinished", answer.ending === "cut");
  setText(part(".figures"), answer.tokens ? `${answer.tokens} token${answer.tokens === 1 ? "" : "s"} in ${answer.seconds} s` : "");
  setText(part(".count"), `${exchange.shown + 1} / ${exchange.answers.length}`);
  // Later answers were written after this one, so only the last can change.
  part(".versions").hidden = !isLast || exchange.answers.length < 2;
  button("retry").hidden = !isLast;
  button("more").hidden = !isLast || !isText || answer.ending === "stop";
  button("copy").hidden = !answer.text;
}

// `streaming` is the answer being written, if any. `from` skips the exchanges before it, which have not changed.
export function draw({ exchanges, isText }, streaming, from = 0) {
  const transcript = byId("transcript");
  byId("welcome").hidden = exchanges.length > 0;
  while (transcript.children.length > exchanges.length) transcript.lastElementChild.remove();
  for (let index = from; index < exchanges.length; index++) {
    const element = transcript.children[index] ?? transcript.appendChild(fromTemplate("exchange"));
    const isLast = index === exchanges.length - 1;
    element.dataset.index = index;
    drawExchange(element, exchanges[index], { isText, isLast, isBusy: shownAnswer(exchanges[index]) === streaming });
  }
}
