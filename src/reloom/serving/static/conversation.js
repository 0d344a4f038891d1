// What a conversation holds, and the turns that a model gets of it.
//
// An exchange is {question, answers, shown}: a retry or a correction adds an answer, and `shown` is the index of the one
// that counts. With `givesResults`, it has no question but follows the results of the calls in the answer before it.
//
// An answer is {text, reasoning, calls, ending, tokens, seconds, promptWasCut, mark, isCorrection, context}.
// - Its ending is the server's finish reason, "stopped", or "cut", which it has from the start so that one saved halfway
//   never looks finished.
// - A call is {id, name, arguments, result}, and a mark is "good" or "bad".
// - Its context is {system, tools, shown} as they were when it was asked for, with an index for each earlier exchange.

export const shownAnswer = (exchange) => exchange.answers[exchange.shown];
export const callsOf = (answer) => answer.calls ?? [];
export const saysSomething = (answer) => Boolean(answer.text.trim() || callsOf(answer).length);
export const isUnfinished = (answer) => ["length", "stopped", "cut"].includes(answer.ending);

export function contextAfter(earlier, system, tools) {
  return { system: system.trim() ? system : "", tools, shown: earlier.map((exchange) => exchange.shown) };
}

export function turnOf(answer, withReasoning = false) {
  const calls = callsOf(answer).map(({ id, name, arguments: given }) => ({ id, type: "function", function: { name, arguments: given } }));
  return {
    role: "assistant",
    content: answer.text,
    ...(withReasoning && answer.reasoning && { reasoning_content: answer.reasoning }),
    ...(calls.length && { tool_calls: calls }),
  };
}

// The turns that lead up to an answer. A question that was stopped unanswered is among them, as it is on the screen.
export function turnsBefore(exchanges, { system, shown }) {
  const turns = system ? [{ role: "system", content: system }] : [];
  let previous = null;
  exchanges.slice(0, shown.length + 1).forEach(({ question, givesResults, answers }, index) => {
    if (!givesResults) turns.push({ role: "user", content: question });
    else turns.push(...callsOf(previous).map(({ id, name, result }) => ({ role: "tool", tool_call_id: id, name, content: result ?? "" })));
    previous = answers[shown[index]];
    if (previous) turns.push(turnOf(previous));
  });
  return turns;
}

// What asks for an answer of the last exchange, or for the rest of one that is begun.
export function promptFor({ exchanges, isText }, answer) {
  if (isText) return { prompt: exchanges.at(-1).question + answer.text };
  const prompt = { messages: turnsBefore(exchanges, answer.context), tools: answer.context.tools };
  if (!answer.text && !answer.reasoning) return prompt;
  prompt.messages.push(turnOf(answer, true));
  return { ...prompt, continue_final_message: true, add_generation_prompt: false };
}

// Adds a piece of a stream, in OpenAI's form.
export function extend(answer, { content, reasoning_content: reasoning, tool_calls: calls }) {
  answer.text += content ?? "";
  if (reasoning) answer.reasoning = (answer.reasoning ?? "") + reasoning;
  for (const piece of calls ?? []) {
    const call = ((answer.calls ??= [])[piece.index] ??= { id: piece.id, name: "", arguments: "" });
    call.name += piece.function?.name ?? "";
    call.arguments += piece.function?.arguments ?? "";
  }
}

// The correction becomes the answer that counts, and the model's own stays beside it as a bad one.
export function correct(exchange, text) {
  const answer = shownAnswer(exchange);
  if (answer.isCorrection) return Object.assign(answer, { text, mark: "good" });
  if (saysSomething(answer)) answer.mark = "bad";
  exchange.shown = exchange.answers.push({ text, ending: "stop", mark: "good", isCorrection: true, context: answer.context }) - 1;
}
