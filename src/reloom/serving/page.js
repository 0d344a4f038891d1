// Whatever comes from the server is shown as text nodes, never as markup.
"use strict";

const field = (id) => document.getElementById(id);
let running = null;

function showStatus(text, isError = false) {
  field("status").textContent = text;
  field("status").classList.toggle("error", isError);
}

async function call(path, options = {}) {
  const key = field("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.status === 401) {
    field("key-field").hidden = false;
    throw new Error(key ? "That is not this server's API key." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function describeModel() {
  const model = (await (await call("v1/models")).json()).data[0];
  const habit = model.trained_on === "pairs" ? "answers your prompt" : "continues your text";
  field("about").textContent = `The model “${model.id}” ${habit}.`;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event !== "data: [DONE]") yield JSON.parse(event.slice("data: ".length));
    }
  }
}

async function generate(signal) {
  const body = { prompt: field("prompt").value, stream: true, stream_options: { include_usage: true } };
  for (const name of ["max_tokens", "temperature", "top_p", "seed"]) {
    if (field(name).value !== "") body[name] = field(name).valueAsNumber;
  }
  const started = performance.now();
  const response = await call("v1/completions", { method: "POST", body: JSON.stringify(body), signal });
  let last;
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    if (chunk.usage) {
      const seconds = ((performance.now() - started) / 1000).toFixed(2);
      const why = last.finish_reason === "length" ? "It reached max tokens." : "The model ended it.";
      const cut = last.prompt_was_cut ? " The prompt was too long, so its beginning was cut." : "";
      showStatus(`${chunk.usage.completion_tokens} tokens in ${seconds} s. ${why}${cut}`);
    } else {
      last = chunk.choices[0];
      field("output").append(last.text);
    }
  }
}

field("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  field("send").textContent = "Stop";
  field("output").textContent = "";
  showStatus("Generating…");
  try {
    await describeModel();
    await generate(running.signal);
  } catch (error) {
    if (running.signal.aborted) showStatus("Stopped.");
    else showStatus(error.message, true);
  }
  running = null;
  field("send").textContent = "Generate";
});

field("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) field("form").requestSubmit();
});

describeModel().catch((error) => showStatus(error.message, true));
