// Draws the conversation. Elements are updated in place, so that focus and a selection outlast a change.

import { callsOf, isUnfinished, saysSomething, shownAnswer } from "./conversation.js";
import { byId, counted, drawEach, setText } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const NOTES = { stopped: "Stopped.", cut: "Cut off: this answer is incomplete." };
const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;
let mostTokens = Infinity; // In one answer of this server.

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
  mostTokens = model.max_tokens_limit;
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

function limitNote({ limit }) {
  const server = limit >= mostTokens ? "start “reloom serve” with a higher -max_tokens, and " : "";
  return `Reached the ${limit ? `limit of ${counted(limit, "token")}` : "token limit"}. For longer answers, ${server}raise Max tokens in Settings.`;
}

function noteOn(answer, isText) {
  if (answer.isCorrection) return "Corrected by you.";
  const ending = answer.ending !== "length" ? NOTES[answer.ending] : isText ? "" : limitNote(answer);
  const empty = saysSomething(answer) ? "" : "The model ended without writing anything.";
  const cut = answer.promptWasCut ? `The model did not see the start of the ${isText ? "text" : "conversation"}: it is too long.` : "";
  return [ending ?? empty, cut].filter(Boolean).join(" ");
}

// It is open while there is nothing else to read, and after that as the reader leaves it.
function drawReasoning(details, answer) {
  details.hidden = !answer.reasoning;
  setText(details.lastElementChild, String(answer.reasoning ?? ""));
  const isAlone = !saysSomething(answer);
  if (details.wasAlone !== isAlone) details.open = details.wasAlone = isAlone;
}

function drawCall(element, call, takesResult, isAnswered) {
  const result = element.querySelector("textarea");
  setText(element.querySelector(".name"), call.name);
  setText(element.querySelector(".arguments"), call.arguments);
  result.parentElement.hidden = !takesResult && !isAnswered;
  result.readOnly = !takesResult;
  if (result.value !== (call.result ?? "")) result.value = call.result ?? "";
}

function drawExchange(element, exchange, next, isText, streaming) {
  const part = (selector) => element.querySelector(selector);
  const button = (action) => part(`[data-action=${action}]`);
  const answer = shownAnswer(exchange);
  const [isBusy, hasCalls, isAnswered] = [answer === streaming, callsOf(answer).length > 0, Boolean(next?.givesResults)];
  const takesResults = hasCalls && !next && !isUnfinished(answer);
  if (element.answer !== answer) part(".editor").hidden = true;
  element.answer = answer;
  element.setAttribute("aria-busy", isBusy);
  part(".question").hidden = isText || Boolean(exchange.givesResults);
  setText(part(".question"), isText ? "" : exchange.question);
  setText(part(".beginning"), isText ? exchange.question : "");
  drawReasoning(part("details"), answer);
  (isText ? setText : showMarkdown)(part(".answer"), answer.text);
  drawEach(part(".calls"), "call", callsOf(answer), (card, call) => drawCall(card, call, takesResults, isAnswered));
  setText(part(".note"), isBusy ? "" : noteOn(answer, isText));
  part(".note").classList.toggle("unfinished", answer.ending === "cut");
  setText(part(".figures"), answer.tokens ? `${counted(answer.tokens, "token")} in ${answer.seconds} s` : "");
  setText(part(".count"), `${exchange.shown + 1} / ${exchange.answers.length}`);
  part(".versions").hidden = isAnswered || exchange.answers.length < 2; // Results belong to their calls.
  setText(button("more").lastElementChild, isText ? "Keep going" : "Continue");
  const offered = {
    results: takesResults,
    more: !next && !hasCalls && isUnfinished(answer),
    copy: answer.text,
    retry: !next,
    good: !isText && saysSomething(answer) && !isUnfinished(answer), // Or the model would learn to break off.
    bad: !isText && saysSomething(answer),
    correct: !isText && !isAnswered,
  };
  for (const [action, isOffered] of Object.entries(offered)) button(action).hidden = !isOffered;
  for (const mark of ["good", "bad"]) button(mark).setAttribute("aria-pressed", answer.mark === mark);
}

// `streaming` is the answer being written, if any. `from` skips the exchanges before it, which have not changed.
export function draw({ exchanges, isText }, streaming, from = 0) {
  byId("welcome").hidden = exchanges.length > 0;
  drawEach(byId("transcript"), "exchange", exchanges, (element, exchange, index) => {
    element.dataset.index = index;
    if (index >= from) drawExchange(element, exchange, exchanges[index + 1], isText, streaming);
  });
}
