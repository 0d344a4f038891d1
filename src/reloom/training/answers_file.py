"""The file of `evaluate -out`: one JSON object for each answer."""

import json
from collections.abc import Sequence
from pathlib import Path

from etils import epath

from reloom.data.answers import Answer
from reloom.errors import UserError
from reloom.store import files, ownership
from reloom.training.answering import is_exact

_KEYS = ["context", "expected", "answer", "exact_match", "messages"]


def require_replaceable(out: str) -> epath.Path:
    if "://" in out or not out:
        raise UserError(f"-out takes the name of a local file, not {out!r}.")
    path = files.locate(Path(out).expanduser().resolve())
    ownership.require_writable(path, "-out")
    Path(path).parent.mkdir(parents=True, exist_ok=True)  # A path that cannot be used should not wait for the answers.
    return path


def write_answers(out: str, expected: Sequence[Answer], given: Sequence[str]) -> None:
    lines = []
    for answer, text in zip(expected, given, strict=True):
        messages = [{"role": message.role, "content": message.content} for message in answer.messages]
        values = answer.context, answer.text, text, is_exact(text, answer.text), messages
        lines.append(json.dumps(dict(zip(_KEYS, values, strict=True)), ensure_ascii=False) + "\n")
    ownership.write_file(require_replaceable(out), "".join(lines).encode(), "-out")
