// The panel that lists the conversations, and downloads their marks.

import { byId, counted, drawEach, setText } from "./dom.js";
import { trainingData } from "./feedback.js";

export function draw(conversations) {
  const all = conversations.all();
  byId("no-conversations").hidden = all.length > 0;
  drawEach(byId("conversations"), "listed", all, (element, { id, exchanges }) => {
    const [title, remove] = element.children;
    const text = exchanges[0].question.slice(0, 100);
    element.dataset.id = id;
    setText(title.firstElementChild, text);
    title.setAttribute("aria-current", id === conversations.id);
    remove.setAttribute("aria-label", `Delete “${text}”`);
  });
  byId("downloads").hidden = conversations.isText;
  for (const [objective, rows] of Object.entries(trainingData(all))) {
    const button = byId(`download-${objective}`);
    button.disabled = !rows.length;
    setText(button.lastElementChild, counted(rows.length, "line"));
    button.onclick = () => download(`${objective}.jsonl`, trainingData(conversations.all())[objective]);
  }
}

function download(name, rows) {
  const file = new Blob(rows.map((row) => `${JSON.stringify(row)}\n`), { type: "application/jsonl" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
