// Talks to the server. Whatever goes wrong comes out as a Failure whose message a person can act on.

export class Failure extends Error {
  constructor(message, { param = null, needsKey = false } = {}) {
    super(message);
    Object.assign(this, { param, needsKey });
  }
}

const QUICK_MS = 8000; // For what needs no work of the model's.
let key = "";

export function useKey(typed) {
  key = typed;
}

export function deadline() {
  const controller = new AbortController();
  setTimeout(() => controller.abort(), QUICK_MS);
  return controller.signal;
}

async function call(path, options) {
  // The server accepts no other key, and `fetch` throws on some of them.
  if (!/^[!-~]*$/.test(key)) {
    throw new Failure("That is not this server's API key: a key has only ASCII characters, and no spaces.", { needsKey: true });
  }
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Failure(`The server ${options.signal.aborted ? "is not responding" : "cannot be reached"}. Check that “reloom serve” is still running.`);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Failure(key ? "That is not this server's API key." : "This server needs its API key.", { needsKey: true });
  }
  const error = (await response.json().catch(() => null))?.error;
  throw error?.message ? new Failure(error.message, { param: error.param }) : notReloom(response);
}

function notReloom(response) {
  return new Failure(`The answer (HTTP ${response.status}) is not Reloom's. Check the server, and any proxy before it.`);
}

export async function fetchModel(signal) {
  const response = await call("v1/models", { signal });
  const card = (await response.json().catch(() => null))?.data?.[0];
  if (!card?.reloom) throw notReloom(response);
  return { name: card.id, ...card.reloom };
}

// Null if the server does not answer.
export const fetchHealth = () => fetch("health", { signal: deadline() }).then((response) => response.json().catch(() => ({})), () => null);

export async function parseMarkdown(text) {
  const response = await call("markdown", { method: "POST", body: JSON.stringify({ text }), signal: deadline() });
  return response.json();
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unread = "";
  for (let piece = await read(); !piece.done; piece = await read()) {
    const lines = (unread + piece.value).split(/\r?\n/);
    unread = lines.pop();
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length).trim());
  }
}

// Calls `onDelta` with each piece of the answer, and returns how the answer ended. Only the server's word makes it complete.
export async function generate(request, signal, onDelta) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call(request.messages ? "v1/chat/completions" : "v1/completions", { method: "POST", body, signal });
  const result = {};
  for await (const event of eventsOf(response)) {
    if (event === "[DONE]") continue;
    let chunk;
    try {
      chunk = JSON.parse(event);
    } catch {
      throw notReloom(response);
    }
    if (chunk.error) throw new Failure(chunk.error.message);
    if (chunk.usage) result.tokens = chunk.usage.completion_tokens;
    for (const choice of chunk.choices ?? []) {
      onDelta(choice.delta ?? { content: choice.text });
      if (choice.finish_reason) Object.assign(result, { ending: choice.finish_reason, promptWasCut: choice.prompt_was_cut });
    }
  }
  if (!result.ending) throw new Failure("The connection was lost before the answer was complete.");
  return result;
}
