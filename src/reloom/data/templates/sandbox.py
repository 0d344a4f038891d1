"""Renders Jinja that came with someone else's model.

Jinja's own sandbox keeps a template from Python's objects, but not from looping for ever or filling the memory.
So templates run in a child process with limits on both.
"""

import atexit
import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reloom.errors import UserError

SECONDS = 2.0  # Of processor time, so a busy machine makes no difference. Long conversations get more.
MEMORY_BYTES = 1 << 30
_CHARACTERS = 1 << 17  # That a template may add to what it is given.
_CHARACTERS_PER_SECOND = 200_000


class TemplateError(UserError):
    """A chat template refused a conversation, or failed on it."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(f"the model's chat template refuses this conversation ({reason}). Change its turns to suit.")


class _Renderer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, request: dict[str, Any]) -> list[dict[str, str]]:
        with self._lock:
            line = b""
            try:
                process = self._running()
                assert process.stdin and process.stdout
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(json.dumps(request).encode() + b"\n")
                    process.stdin.flush()
                    line = process.stdout.readline()
            finally:
                if not line.endswith(b"\n"):  # Also on Ctrl-C: a late answer must not meet the next question.
                    self._stop()
        return json.loads(line) if line.endswith(b"\n") else [{"error": "it takes too much time or memory"}]

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            command = [sys.executable, "-P", str(Path(__file__).with_name("renderer.py")), str(MEMORY_BYTES)]
            # In a session of its own, it outlives a Ctrl-C that this process survives.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


_RENDERER = _Renderer()


def render(source: str, variables: dict[str, Any]) -> str:
    return render_all(source, [variables])[0]


def render_all(source: str, cases: Sequence[dict[str, Any]]) -> list[str]:
    """One text for each set of variables. A round trip costs more than most renderings do."""
    answers = _RENDERER.ask({"source": source, "cases": list(map(_with_limits, cases))})
    if errors := [answer["error"] for answer in answers if "error" in answer]:
        raise TemplateError(errors[0])
    return [answer["text"] for answer in answers]


def _with_limits(variables: dict[str, Any]) -> dict[str, Any]:
    messages = variables["messages"]
    size = sum(len(m["content"] if len(m) == 2 else str(m)) + 100 for m in messages) + len(str(variables.get("tools")))
    limits = {"seconds": SECONDS + size / _CHARACTERS_PER_SECOND, "characters": _CHARACTERS + 8 * size}
    return {"variables": variables, **limits}
