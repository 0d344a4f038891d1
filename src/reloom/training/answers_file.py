"""The file of `evaluate -out`: one JSON object for each answer."""

import json
from collections.abc import Sequence
from pathlib import Path

from reloom.data.answers import Answer
from reloom.errors import UserError
from reloom.store import files
from reloom.training.answering import is_exact

_KEYS = ["context", "expected", "answer", "exact_match", "messages"]


def require_replaceable(out: str) -> Path:
    """Only an empty file, or one that `write_answers` wrote, may be replaced."""
    if "://" in out or not out:
        raise UserError(f"-out takes the name of a local file, not {out!r}.")
    path = Path(out).expanduser().resolve()
    if path.exists() and not (path.is_file() and _holds_answers(path)):
        raise UserError(f"{out} exists, and is not a file of answers that evaluate wrote. Give -out another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_answers(out: str, expected: Sequence[Answer], given: Sequence[str]) -> None:
    lines = []
    for answer, text in zip(expected, given, strict=True):
        messages = [{"role": message.role, "content": message.content} for message in answer.messages]
        values = answer.context, answer.text, text, is_exact(text, answer.text), messages
        lines.append(json.dumps(dict(zip(_KEYS, values, strict=True)), ensure_ascii=False) + "\n")
    files.write_atomically(files.locate(require_replaceable(out)), "".join(lines).encode())


def _holds_answers(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            return all(isinstance(row := json.loads(line), dict) and list(row) == _KEYS for line in file)
        except (ValueError, RecursionError):
            return False
