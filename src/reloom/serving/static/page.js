// What each control does.

import { fetchModel, generate, reasonForDelay } from "./client.js";
import { Conversation, read, shownAnswer, storageNameOf, write } from "./conversation.js";
import { byId, copyText, hasKeyboard, onSingleClick, showNotice } from "./dom.js";
import * as settings from "./settings.js";
import * as transcript from "./transcript.js";

const KEY_NAME = `reloom ${location.pathname} key`;
const box = byId("message");
let conversation = null; // Until the server has named its model.
let running = null; // The AbortController of the open request.
let streaming = null; // The answer that it is writing.

const key = () => byId("key").value.trim();

function save() {
  if (!conversation) return true;
  Object.assign(conversation, { draft: box.value, settings: settings.typed() });
  return conversation.save();
}

function draw() {
  const focused = document.activeElement;
  if (conversation) transcript.draw(conversation, streaming);
  byId("stop").hidden = !running;
  byId("send").disabled = Boolean(running);
  // A keyboard must not be left on a control that has just gone.
  const isGone = focused.disabled || !focused.getClientRects().length || getComputedStyle(focused).visibility === "hidden";
  if (isGone && hasKeyboard()) box.focus();
}

function setDraft(text) {
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function report(error, again) {
  const isSetting = settings.has(error.param);
  const remedy = isSetting || error.needsKey ? null : { label: "Try again", act: error.again ?? again };
  showNotice(error.message, { isError: true, remedy });
  byId("key-form").hidden = !error.needsKey;
  // Last, since the notice takes room that the field could be scrolled into.
  if (isSetting) settings.pointTo(error.param);
  if (error.needsKey) byId("key").focus();
}

// Comes before every request, since the server may have been restarted with another model.
async function connect(signal) {
  const model = await fetchModel(key(), signal);
  write("sessionStorage", KEY_NAME, key());
  byId("key-form").hidden = true;
  transcript.introduce(model);
  settings.showDefaults(model);
  if (storageNameOf(model) === conversation?.storageName) return;
  const typedEarly = conversation ? [] : Object.entries(settings.typed()).filter(([, value]) => value);
  conversation = new Conversation(model);
  settings.fill({ ...conversation.settings, ...Object.fromEntries(typedEarly) });
  setDraft(box.value || conversation.draft);
  draw();
}

// Runs one request at a time. `work` takes its abort signal.
async function run(work, again) {
  if (running) return;
  running = new AbortController();
  showNotice();
  draw();
  let failure = null;
  try {
    await work(running.signal);
  } catch (error) {
    if (!running.signal.aborted) failure = error;
  }
  running = streaming = null;
  draw();
  if (failure) report(failure, again);
  else if (!save()) showNotice("This browser's storage is full or turned off, so a reload will lose this conversation.");
}

// Says why no text has come, after a second. Returns the function that ends the wait.
function explainDelay() {
  let isWaiting = true;
  let reason = "";
  setTimeout(async () => {
    if (isWaiting) reason = await reasonForDelay();
    if (isWaiting && reason) showNotice(reason);
  }, 1000);
  return () => {
    if (isWaiting && reason && byId("status").textContent === reason) showNotice();
    isWaiting = false;
  };
}

// Streams into the last exchange's shown answer. If the request fails before any text, `undo` restores what was there.
async function answerLast(signal, undo) {
  const answer = (streaming = shownAnswer(conversation.exchanges.at(-1)));
  const begun = answer.text;
  const started = performance.now();
  const stopWaiting = explainDelay();
  try {
    const request = { ...conversation.prompt(byId("system").value, begun), ...settings.sampling() };
    if (settings.coversConversation()) settings.setOpen(false);
    transcript.follow();
    draw();
    save();
    const result = await generate(request, key(), signal, (text, reasoning) => {
      stopWaiting();
      answer.text += text;
      if (reasoning) answer.reasoning = (answer.reasoning ?? "") + reasoning;
      if (!signal.aborted) transcript.draw(conversation, answer, conversation.exchanges.length - 1);
    });
    Object.assign(answer, result, { seconds: ((performance.now() - started) / 1000).toFixed(1) });
  } catch (error) {
    if (signal.aborted) answer.ending = "stopped";
    else if (answer.text === begun) undo();
    else error.again = retry;
    throw error;
  } finally {
    stopWaiting();
  }
}

function send() {
  if (!box.value.trim()) return box.focus();
  run(async (signal) => {
    const question = box.value;
    await connect(signal);
    const { exchanges, isText } = conversation;
    exchanges.push({ question: isText ? question : question.trim(), answers: [{ text: "", ending: "cut" }], shown: 0 });
    setDraft(box.value.replace(question, ""));
    await answerLast(signal, () => {
      exchanges.pop();
      setDraft([question, box.value].filter(Boolean).join("\n"));
    });
  }, send);
}

// Adds an answer to the last exchange, which keeps those it has.
function answerAgain(begun, again) {
  const exchange = conversation.exchanges.at(-1);
  run(async (signal) => {
    await connect(signal);
    if (exchange !== conversation.exchanges.at(-1)) return;
    const before = { answers: exchange.answers, shown: exchange.shown };
    const kept = exchange.answers.filter((answer, index) => answer.text && !(begun && index === exchange.shown));
    Object.assign(exchange, { answers: [...kept, { text: begun, ending: "cut" }], shown: kept.length });
    await answerLast(signal, () => Object.assign(exchange, before));
  }, again);
}

const retry = () => answerAgain("", retry);
const keepGoing = () => answerAgain(shownAnswer(conversation.exchanges.at(-1)).text, keepGoing);

function turnTo(exchange, step) {
  exchange.shown = (exchange.shown + step + exchange.answers.length) % exchange.answers.length;
  draw();
  save();
}

async function copy(exchange, button) {
  try {
    await copyText((conversation.isText ? exchange.question : "") + shownAnswer(exchange).text);
  } catch {
    return showNotice("The browser did not allow copying. Select the text and copy it.", { isError: true });
  }
  button.lastElementChild.textContent = "Copied";
  setTimeout(() => (button.lastElementChild.textContent = "Copy"), 1500);
}

function startAfresh() {
  if (hasKeyboard()) box.focus();
  if (!conversation?.exchanges.length) return;
  running?.abort();
  const replace = (exchanges) => {
    conversation.exchanges = exchanges;
    showNotice();
    draw();
    save();
  };
  const old = conversation.exchanges;
  replace([]);
  showNotice("Started a new conversation.", { remedy: { label: "Undo", act: () => replace(old) } });
}

function open() {
  showNotice();
  connect().then(draw, (error) => report(error, open));
}

byId("transcript").addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (!button) return;
  const exchange = conversation.exchanges[button.closest("article").dataset.index];
  const { action } = button.dataset;
  if (action === "copy") copy(exchange, button);
  else if (action === "earlier" || action === "later") turnTo(exchange, action === "later" ? 1 : -1);
  else if (event.detail < 2) (action === "retry" ? retry : keepGoing)();
});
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
  if (event.key !== "Escape" || event.isComposing) return;
  if (running) running.abort();
  else settings.setOpen(false);
});
document.addEventListener("visibilitychange", () => document.hidden && save());
window.addEventListener("pagehide", save);

settings.start(save);
byId("key").value = read("sessionStorage", KEY_NAME) ?? "";
open();
