// Shows Markdown, which the server parses into a tree. Text that it has not parsed yet follows as it was written.

import { parseMarkdown } from "./client.js";
import { fromTemplate, keepFocus, setText } from "./dom.js";

const TAGS = /^(p|h[1-6]|[uo]l|li|blockquote|hr|pre|code|em|strong|s|a|table|thead|tbody|t[rhd])$/;
const OPEN_ENDED = /^([uo]l|li|blockquote|p|h[1-6]|pre)$/;
const PAUSE = 9; // Times as long as a request took: parsing slows the model, which shares the server's process.
const UNPARSED = { source: "", tree: [] };
const views = new WeakMap();

export function showMarkdown(element, text) {
  if (!views.has(element)) views.set(element, { ...UNPARSED });
  const view = views.get(element);
  if (text === view.text && !view.hasFailed) return;
  view.text = text;
  if (!text.startsWith(view.source)) Object.assign(view, UNPARSED);
  draw(element, view);
  if (!view.isAsking) catchUp(element, view);
}

async function catchUp(element, view) {
  view.isAsking = true;
  for (let source; element.isConnected && (source = view.text.trimEnd()) !== view.source; ) {
    const began = performance.now();
    const tree = await parseMarkdown(source).catch(() => null);
    view.hasFailed = !tree;
    if (tree && view.text.startsWith(source)) draw(element, Object.assign(view, { source, tree }));
    const pause = tree ? Math.min(Math.max(PAUSE * (performance.now() - began), 80), 1000) : 1000;
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (!tree && source === view.text.trimEnd()) break;
  }
  view.isAsking = false;
}

function draw(element, { text, source, tree }) {
  const rest = text.slice(source.length).trimEnd();
  const isNewBlock = !tree.length || /^\s*\n\s*\n/.test(rest);
  patch(element, !rest ? tree : isNewBlock ? [...tree, ["p", {}, rest.replace(/^\s*\n/, "")]] : extended(tree, rest));
  keepFocus();
}

// With more text at the end of its last block.
function extended(nodes, text) {
  const last = nodes.at(-1);
  if (!Array.isArray(last) || !OPEN_ENDED.test(last[0])) return [...nodes, text];
  return [...nodes.slice(0, -1), [last[0], last[1], ...extended(last.slice(2), text)]];
}

// Changes only what differs, so that a selection, the focus and a block's scrolling outlast the stream.
function patch(parent, nodes) {
  nodes.forEach((node, index) => {
    const tag = typeof node === "string" ? undefined : TAGS.test(node[0]) ? node[0] : "span";
    let own = parent.childNodes[index];
    if (!own || own.tag !== tag) {
      const made = Object.assign(create(tag), { tag });
      own ? own.replaceWith(made) : parent.append(made);
      own = made;
    }
    if (tag) fill(own, node);
    else setText(own, node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function create(tag) {
  if (!tag) return document.createTextNode("");
  return tag === "pre" ? fromTemplate("code") : document.createElement(tag);
}

function fill(element, [, { language, href, value, align }, ...children]) {
  if (element.tag === "pre") {
    setText(element.querySelector(".language"), language);
    return setText(element.querySelector("code"), children.join(""));
  }
  if (element.tag === "a") Object.assign(element, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  if (value !== undefined) Object.assign(element, { value, className: value > 99 ? "wide" : "" });
  if (/^t[hd]$/.test(element.tag)) element.className = align ?? "";
  patch(element, children);
}
