"""Has a model answer greedily, compares its answers with the expected ones, and writes them for `evaluate -out`."""

import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from etils import epath
from sacrebleu.metrics import CHRF

from reloom.data.answers import Answer
from reloom.data.notes import counted
from reloom.errors import UserError
from reloom.generation.engine import Engine
from reloom.generation.settings import Sampling
from reloom.store import files, ownership
from reloom.store.loading import LoadedModel

logger = logging.getLogger(__name__)

_MOST_SLOTS = 32
_CACHED_TOKENS = 8192  # Over all slots, to bound the cache's memory.
_SECONDS_PER_LINE = 30
_KEYS = ["context", "expected", "answer", "exact_match", "messages"]


def answer_all(loaded: LoadedModel, expected: Sequence[Answer]) -> list[str]:
    """Greedily, with no penalty. A long expected answer allows more tokens."""
    encode = loaded.tokenizer.encode
    lengths = [sum(len(encode(message.content)) for message in answer.messages) for answer in expected]
    # Prompts of like length share a batch, whose cache is as long as its longest needs.
    waiting = sorted(range(len(expected)), key=lengths.__getitem__, reverse=True)
    engine, jobs, due = Engine(loaded, _MOST_SLOTS), {}, time.monotonic() + _SECONDS_PER_LINE
    while waiting or engine.active:
        while waiting and engine.free_slots and engine.active * lengths[waiting[-1]] <= _CACHED_TOKENS:
            answer = expected[index := waiting.pop()]
            most = max(Sampling.max_tokens, 2 * len(encode(answer.text)))
            jobs[index] = engine.submit(answer.messages, Sampling(temperature=0, max_tokens=most))
        engine.step()
        if time.monotonic() > due:
            logger.info(f"Answered {len(jobs) - engine.active:,} of {len(expected):,}.")
            due = time.monotonic() + _SECONDS_PER_LINE
    if cut := sum(job.prompt_was_cut for job in jobs.values()):
        logger.warning(f"{counted(cut, 'context')} did not fit the model's window, and lost the earliest part.")
    return [jobs[index].text for index in range(len(expected))]


def is_exact(given: str, expected: str) -> bool:
    return given.strip() == expected.strip()


def score_answers(given: Sequence[str], expected: Sequence[str]) -> dict[str, float]:
    return {
        "exact_match": sum(map(is_exact, given, expected)) / len(expected),
        "chrf": CHRF().corpus_score(list(given), [list(expected)]).score,
    }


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
