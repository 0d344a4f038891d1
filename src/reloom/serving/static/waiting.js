// Says why a request is silent. It gives none up by itself, since a laptop may take minutes to read a long prompt.

import { fetchHealth } from "./client.js";
import { showNotice } from "./dom.js";

const FIRST_MS = 1500;
const EVERY_MS = 2500;
const PATIENCE_MS = 15_000;

function reasonFor(health, isOverdue) {
  if (!health) return "The server is not responding. Check that “reloom serve” is still running.";
  if (health.status === "warming up") return "The model is warming up. It will answer when it is ready.";
  if (health.waiting) return "The server is busy. This message is in its queue.";
  return isOverdue ? "The model has written nothing for a while. It may be reading a long prompt, or be stuck." : "";
}

// Call `heard` at each sign of life, and `end` at the last.
export function watchSilence(tryAgain) {
  let timer = null;
  let isShown = false;
  function checkAfter(delay, silence) {
    const own = (timer = setTimeout(async () => {
      const health = await fetchHealth();
      if (own !== timer) return;
      const isOverdue = silence >= PATIENCE_MS;
      const reason = reasonFor(health, isOverdue);
      const remedy = !health || isOverdue ? { label: "Try again", act: tryAgain } : null;
      if (reason || isShown) showNotice(reason, { isError: !health, remedy });
      isShown = Boolean(reason);
      checkAfter(EVERY_MS, silence + EVERY_MS);
    }, delay));
  }
  function end() {
    clearTimeout(timer);
    if (isShown) showNotice();
    [timer, isShown] = [null, false];
  }
  function heard() {
    end();
    checkAfter(FIRST_MS, FIRST_MS);
  }
  heard();
  return { heard, end };
}
