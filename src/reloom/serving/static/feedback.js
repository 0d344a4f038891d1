// Marked and corrected answers as training data, in TRL's conversational layouts.

import { saysSomething, turnOf, turnsBefore } from "./conversation.js";

const keyOf = (...parts) => JSON.stringify(parts);

// Some chat templates need an answer between two questions, so one that got none joins the next.
function withoutEmptyAnswers(turns) {
  const kept = [];
  for (const turn of turns.filter(({ role, content, tool_calls: calls }) => role !== "assistant" || content.trim() || calls)) {
    if (turn.role === "user" && kept.at(-1)?.role === "user") kept.at(-1).content += `\n\n${turn.content}`;
    else kept.push(turn);
  }
  return kept;
}

// A call's id differs each time, so it cannot say whether two turns are the same.
const gist = (turns) => turns.map(({ role, content, tool_calls: calls }) => [role, content.trim(), calls?.map((call) => call.function)]);

// Each answer once, by its key. One that is marked bad anywhere is bad.
function marked(conversations) {
  const found = new Map();
  for (const { exchanges } of conversations.toReversed()) {
    for (const answer of exchanges.flatMap(({ answers }) => answers).filter((answer) => answer.mark && saysSomething(answer))) {
      const { tools } = answer.context;
      const prompt = withoutEmptyAnswers(turnsBefore(exchanges, answer.context));
      const key = keyOf(tools, gist([...prompt, turnOf(answer)]));
      if (!found.has(key) || answer.mark === "bad") found.set(key, { prompt, tools, answer, isGood: answer.mark === "good" });
    }
  }
  return found;
}

// A conversation up to its last good answer. Its other answers have weight 0, and so are context only.
function sft(found) {
  const unlearnt = new Map([...found].filter(([, { isGood }]) => isGood));
  const rows = [];
  for (const [key, { prompt, tools, answer }] of [...unlearnt].sort(([, one], [, other]) => other.prompt.length - one.prompt.length)) {
    if (!unlearnt.has(key)) continue;
    const messages = [...prompt, turnOf(answer)].map((turn, index, turns) => {
      if (turn.role !== "assistant") return turn;
      const own = keyOf(tools, gist(turns.slice(0, index + 1)));
      const reasoning = unlearnt.get(own)?.answer.reasoning;
      return unlearnt.delete(own) ? { ...turn, ...(reasoning && { reasoning_content: reasoning }) } : { ...turn, weight: 0 };
    });
    rows.push({ messages, tools });
  }
  return rows;
}

function byPrompt(found) {
  const groups = new Map();
  for (const item of found.values()) {
    const key = keyOf(item.tools, gist(item.prompt));
    groups.set(key, [...(groups.get(key) ?? []), item]);
  }
  return [...groups.values()];
}

// Answers to one prompt keep their reasoning only if all have some, or a correction would teach the model not to reason.
const allReason = (answers) => answers.every((answer) => answer.reasoning);

function kto(found) {
  return byPrompt(found).flatMap((items) => {
    const withReasoning = allReason(items.map(({ answer }) => answer));
    return items.map(({ prompt, tools, answer, isGood }) => ({ prompt, completion: [turnOf(answer, withReasoning)], label: isGood, tools }));
  });
}

// Each good answer against each bad one to the same prompt.
function dpo(found) {
  const pair = ({ prompt, tools, answer: good }, { answer: bad }) => {
    const bothReason = allReason([good, bad]);
    return { prompt, chosen: [turnOf(good, bothReason)], rejected: [turnOf(bad, bothReason)], tools };
  };
  return byPrompt(found).flatMap((items) =>
    items.filter(({ isGood }) => isGood).flatMap((good) => items.filter(({ isGood }) => !isGood).map((bad) => pair(good, bad))),
  );
}

// The rows of each objective's file.
export function trainingData(conversations) {
  const found = marked(conversations);
  return { sft: sft(found), kto: kto(found), dpo: dpo(found) };
}
