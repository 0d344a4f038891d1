// What each control does.

import { deadline, fetchModel, generate, useKey } from "./client.js";
import { callsOf, contextAfter, correct, extend, promptFor, saysSomething, shownAnswer } from "./conversation.js";
import { byId, copyText, hasKeyboard, isCovered, keepFocus, onSingleClick, openPanel, showNotice, showPanel } from "./dom.js";
import * as history from "./history.js";
import * as settings from "./settings.js";
import { Conversations, read, storageNameOf, write } from "./storage.js";
import * as transcript from "./transcript.js";
import { watchSilence } from "./waiting.js";

const KEY_NAME = `reloom ${location.pathname} key`;
const DRAFT_NAME = `reloom ${location.pathname} draft`; // Needs no model's name, and so no key.
const AGAIN = "again"; // Why a silent request was aborted.
const box = byId("message");
let model = null; // Until the server has named it.
let chat = null; // Its conversations.
let running = null; // The AbortController of the open request.
let streaming = null; // The answer that it is writing.

const openEditor = () => document.querySelector(".editor:not([hidden])");

function save() {
  write("sessionStorage", DRAFT_NAME, box.value);
  if (!chat) return true;
  Object.assign(chat, { draft: box.value, settings: settings.typed() });
  return chat.save();
}

function draw() {
  if (chat) transcript.draw(chat, streaming);
  if (chat && openPanel() === "history") history.draw(chat);
  byId("stop").hidden = !running;
  byId("send").disabled = Boolean(running);
  keepFocus();
}

// Follows each change to a conversation. Returns whether it is stored.
function commit() {
  const isSaved = save();
  draw();
  if (!isSaved) showNotice("This browser's storage is full or turned off, so a reload will lose the latest messages and marks. To make room, delete conversations in History.");
  return isSaved;
}

function setDraft(text) {
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function report(error, again) {
  const isSetting = settings.has(error.param);
  const remedy = isSetting || error.needsKey ? null : { label: "Try again", act: again };
  byId("key-form").hidden = !error.needsKey;
  showNotice(error.message, { isError: true, remedy });
  // Last, since the notice takes room that the field could be scrolled into.
  if (isSetting) settings.pointTo(error.param);
}

// Comes before every request, since the server may have been restarted with another model.
async function connect(signal) {
  const key = byId("key").value.trim();
  useKey(key);
  model = await fetchModel(signal);
  write("sessionStorage", KEY_NAME, key);
  byId("key-form").hidden = true;
  transcript.introduce(model);
  settings.showDefaults(model);
  if (storageNameOf(model) === chat?.storageName) return;
  const typedEarly = chat ? [] : Object.entries(settings.typed()).filter(([, value]) => value);
  chat = new Conversations(model);
  settings.fill({ ...chat.settings, ...Object.fromEntries(typedEarly) });
  setDraft(box.value || chat.draft);
  byId("transcript").replaceChildren();
  draw();
}

// Runs one request at a time. `work` takes its abort signal, and a function to call when the server is heard from.
async function run(work, again) {
  if (running) return;
  const { signal } = (running = new AbortController());
  const silence = watchSilence(() => running.abort(AGAIN));
  showNotice();
  draw();
  const failure = await connect(signal).then(() => work(signal, silence.heard)).catch((error) => error);
  silence.end();
  running = streaming = null;
  commit();
  if (signal.reason === AGAIN) (failure?.again ?? again)();
  else if (failure && !signal.aborted) {
    report(failure, failure.again ?? again);
    if (failure.needsKey) byId("key").focus();
  }
}

// Streams into the last exchange's shown answer. If the request fails before any of it comes, `undo` restores what was there.
async function answerLast(signal, heard, undo) {
  const { exchanges } = chat;
  const answer = (streaming = shownAnswer(exchanges.at(-1)));
  const size = () => answer.text.length + (answer.reasoning?.length ?? 0) + callsOf(answer).length;
  const [begun, started] = [size(), performance.now()];
  try {
    const sampling = settings.sampling();
    const system = byId("system").value.trim() ? byId("system").value : (model.system ?? ""); // The server's own belongs in training data too.
    answer.context = contextAfter(exchanges.slice(0, -1), system, chat.isText ? undefined : settings.tools());
    answer.limit = Math.min(sampling.max_tokens ?? model.defaults.max_tokens, model.max_tokens_limit);
    if (isCovered()) showPanel();
    transcript.follow();
    save();
    draw();
    const result = await generate({ ...promptFor(chat, answer), ...sampling }, signal, (delta) => {
      if (signal.aborted) return;
      heard();
      extend(answer, delta);
      transcript.draw(chat, answer, exchanges.length - 1);
    });
    const seconds = Number(answer.seconds ?? 0) + (performance.now() - started) / 1000;
    Object.assign(answer, result, { tokens: (answer.tokens ?? 0) + (result.tokens ?? 0), seconds: seconds.toFixed(1) });
  } catch (error) {
    if (signal.aborted && signal.reason !== AGAIN) answer.ending = "stopped";
    else if (size() === begun) undo();
    else error.again = retry;
    throw error;
  }
}

function ask(exchange, signal, heard, undo) {
  const { exchanges } = chat;
  exchanges.push({ ...exchange, answers: [{ text: "", ending: "cut" }], shown: 0 });
  return answerLast(signal, heard, () => {
    exchanges.pop();
    undo?.();
  });
}

function send() {
  const question = box.value;
  if (!question.trim()) return box.focus();
  run((signal, heard) => {
    setDraft(box.value.replace(question, ""));
    const restore = () => setDraft([question, box.value].filter(Boolean).join("\n"));
    return ask({ question: chat.isText ? question : question.trim() }, signal, heard, restore);
  }, send);
}

// Makes a control that does `work` on the last exchange, unless connecting finds another model.
function onLast(work) {
  return function act() {
    const exchange = chat.exchanges.at(-1);
    run((signal, heard) => (exchange && exchange === chat.exchanges.at(-1) ? work(exchange, signal, heard) : null), act);
  };
}

// Adds an answer to an exchange, which keeps those that it has, apart from empty ones and one that is `replaced`.
function answerAgain(exchange, signal, heard, replaced = null) {
  const before = { answers: exchange.answers, shown: exchange.shown };
  const kept = exchange.answers.filter((answer) => answer.mark || (answer !== replaced && (saysSomething(answer) || answer.reasoning)));
  const { text = "", reasoning, tokens, seconds } = replaced ?? {};
  Object.assign(exchange, { answers: [...kept, { text, reasoning, tokens, seconds, ending: "cut" }], shown: kept.length });
  return answerLast(signal, heard, () => Object.assign(exchange, before));
}

const retry = onLast(answerAgain);
const keepGoing = onLast((exchange, signal, heard) => answerAgain(exchange, signal, heard, shownAnswer(exchange)));
const sendResults = onLast((_, signal, heard) => ask({ question: "", givesResults: true }, signal, heard));

function turnTo(exchange, step) {
  exchange.shown = (exchange.shown + step + exchange.answers.length) % exchange.answers.length;
  commit();
}

function toggleMark(answer, mark) {
  answer.mark = answer.mark === mark ? undefined : mark;
  commit();
}

// What was typed is still there if it is opened again on the same answer.
function beginCorrection(article, answer) {
  const [editor, field] = [article.querySelector(".editor"), article.querySelector(".editor textarea")];
  if (editor.answer !== answer) [editor.answer, field.value] = [answer, answer.text];
  editor.hidden = false;
  field.focus();
}

function endCorrection(article) {
  article.querySelector(".editor").hidden = true;
  article.querySelector("[data-action=correct]").focus();
}

function saveCorrection(article, exchange) {
  const field = article.querySelector(".editor textarea");
  const [text, answer] = [field.value.trim(), shownAnswer(exchange)];
  if (!text) return field.focus();
  if (text !== answer.text.trim()) correct(exchange, text);
  endCorrection(article);
  commit();
}

async function copy(text, button) {
  try {
    await copyText(text);
  } catch {
    return showNotice("The browser did not allow copying. Select the text and copy it.", { isError: true });
  }
  button.lastElementChild.textContent = "Copied";
  setTimeout(() => (button.lastElementChild.textContent = "Copy"), 1500);
}

// Shows the conversation with this id, or a new one. Returns whether all are stored.
function switchTo(id) {
  running?.abort();
  if (streaming) streaming.ending = "stopped";
  save();
  chat.open(id);
  transcript.follow();
  showNotice();
  return commit();
}

function startAfresh() {
  if (hasKeyboard()) box.focus();
  if (isCovered()) showPanel();
  if (!chat?.exchanges.length) return;
  save(); // It may take another id.
  const { id } = chat;
  const undo = () => switchTo(id);
  if (switchTo()) showNotice("Started a new conversation. The last one is in History.", { remedy: { label: "Undo", act: undo } });
}

function remove(id) {
  const wasShown = id === chat.id;
  if (wasShown) switchTo();
  const removed = chat.all().find((other) => other.id === id);
  chat.remove(id);
  const undo = () => {
    chat.restore(removed);
    if (wasShown) return switchTo(id);
    showNotice();
    commit();
  };
  if (commit()) showNotice("Deleted the conversation and its marks.", { remedy: { label: "Undo", act: undo } });
}

function open() {
  showNotice();
  connect(deadline()).then(draw, (error) => {
    report(error, open);
    // Not from someone who is typing, or the rest of their message would go into the key.
    if (error.needsKey && !box.value) byId("key").focus();
  });
}

function togglePanel(id) {
  showPanel(openPanel() === id ? null : id);
  draw();
  const controls = [...byId(id).querySelectorAll(id === "settings" ? "textarea, input" : "button")];
  if (hasKeyboard()) controls.find((control) => control.getClientRects().length)?.focus();
}

byId("transcript").addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (!button) return;
  const article = button.closest("article");
  const exchange = chat.exchanges[article.dataset.index];
  const answer = shownAnswer(exchange);
  const repeatable = { earlier: () => turnTo(exchange, -1), later: () => turnTo(exchange, 1) };
  const single = {
    copy: () => copy((chat.isText ? exchange.question : "") + answer.text, button),
    "copy-code": () => copy(button.closest(".code").querySelector("code").textContent, button),
    good: () => toggleMark(answer, "good"),
    bad: () => toggleMark(answer, "bad"),
    correct: () => beginCorrection(article, answer),
    save: () => saveCorrection(article, exchange),
    cancel: () => endCorrection(article),
    retry,
    more: keepGoing,
    results: sendResults,
  };
  (event.detail < 2 ? { ...repeatable, ...single } : repeatable)[button.dataset.action]?.();
});
byId("transcript").addEventListener("input", ({ target }) => {
  const card = target.closest(".call");
  if (card) callsOf(card.closest("article").answer)[[...card.parentElement.children].indexOf(card)].result = target.value;
});
onSingleClick(byId("conversations"), ({ target }) => {
  const button = target.closest("[data-action]");
  if (!button) return;
  const { id } = button.parentElement.dataset;
  if (button.dataset.action === "delete") return remove(id);
  if (id !== chat.id) switchTo(id);
  if (isCovered()) showPanel();
});
for (const id of ["settings", "history"]) {
  byId(`open-${id}`).addEventListener("click", () => togglePanel(id));
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    showPanel();
  });
}
onSingleClick(byId("send"), send);
onSingleClick(byId("stop"), () => running?.abort());
onSingleClick(byId("new"), startAfresh);
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  open();
});
box.addEventListener("input", () => setDraft(box.value));
box.addEventListener("keydown", (event) => {
  // An input method's Enter picks a word. Safari marks it only by its key code.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  if (event.ctrlKey || event.metaKey || (hasKeyboard() && !event.shiftKey)) {
    event.preventDefault();
    send();
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || event.repeat) return;
  const editor = event.target.closest(".editor");
  if (editor) endCorrection(editor.closest("article"));
  else if (openPanel()) showPanel();
  else running?.abort();
});
window.addEventListener("storage", () => {
  if (!running && !openEditor()) chat?.refresh();
  draw();
});
document.addEventListener("visibilitychange", () => document.hidden && save());
window.addEventListener("pagehide", save);

settings.start(save);
byId("key").value = read("sessionStorage", KEY_NAME) ?? "";
setDraft(box.value || String(read("sessionStorage", DRAFT_NAME) ?? ""));
open();
