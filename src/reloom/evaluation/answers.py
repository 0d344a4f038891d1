"""A model's greedy answers: all of them for `evaluate`, beside the expected ones, and a few samples for a run."""

import contextlib
import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from etils import epath

from reloom.config.statements import Config
from reloom.data.answers import Answer, Sample, sample_prompts
from reloom.data.mixture import Data, caches_of
from reloom.data.notes import counted, progress
from reloom.data.templates import Template
from reloom.data.templates.forms import CallForm
from reloom.environment import release_freed_memory
from reloom.errors import UserError
from reloom.generation.engine import Engine
from reloom.generation.replies import CallParser, ReasoningParser, ReplyParser
from reloom.generation.settings import Sampling
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel
from reloom.parallel import hosts
from reloom.store import files, ownership
from reloom.store.loading import LoadedModel
from reloom.store.results import write_samples

logger = logging.getLogger(__name__)

_MOST_SLOTS, _DEEP_SLOTS = 32, 4
_CACHED_TOKENS = 8192  # Over all slots, to bound the cache's memory.
_FEWEST_TOKENS = 128
_KEYS = ["context", "expected", "answer", "exact_match", "messages"]
_SAMPLING = Sampling(temperature=0, max_tokens=48)
_BASE_SAMPLING = Sampling(temperature=0, max_tokens=32)  # A base model seldom stops by itself.
_CANDIDATES = 6  # For each sample of a fine-tune, which shows the shortest.


def answer_all(loaded: LoadedModel, expected: Sequence[Answer]) -> list[str]:
    """Greedily, with no penalty. A long expected answer allows more tokens."""
    encode = loaded.tokenizer.encode
    lengths = [sum(len(encode(message.content)) for message in answer.messages) for answer in expected]
    # Prompts of like length share a batch, whose cache is as long as its longest needs.
    waiting = sorted(range(len(expected)), key=lengths.__getitem__, reverse=True)
    engine, jobs, done = Engine(loaded, _MOST_SLOTS), {}, 0
    with progress("Answering", len(expected), "answers") as advance:
        while waiting or engine.active:
            while waiting and engine.free_slots and engine.active * lengths[waiting[-1]] <= _CACHED_TOKENS:
                answer = expected[index := waiting.pop()]
                most = max(_FEWEST_TOKENS, 2 * len(encode(answer.text)))
                tools = answer.messages[0].fields.get("tools") if answer.messages else None
                jobs[index] = engine.submit(answer.messages, Sampling(temperature=0, max_tokens=most, tools=tools))
            engine.step()
            advance(len(jobs) - engine.active - done)
            done = len(jobs) - engine.active
    if cut := sum(job.prompt_was_cut for job in jobs.values()):
        logger.warning(f"{counted(cut, 'context')} did not fit the model's window, and lost the earliest part.")
    return [jobs[index].text for index in range(len(expected))]


def _is_exact(given: str, expected: str) -> bool:
    return given.strip() == expected.strip()


def score_answers(given: Sequence[str], expected: Sequence[str]) -> dict[str, float]:
    from sacrebleu.metrics import CHRF  # Training imports this module, and need not wait for it.

    return {
        "exact_match": sum(map(_is_exact, given, expected)) / len(expected),
        "chrf": CHRF().corpus_score(list(given), [list(expected)]).score,
    }


def score_calls(given: Sequence[str], expected: Sequence[str], form: CallForm | None) -> dict[str, float]:
    """Nothing if no call is expected. An answer's calls may come in any order, and one too many counts as wrong."""
    wanted = [_calls(text, form) for text in expected] if form else []
    if not (form and any(wanted)):
        return {}
    right = total = 0
    for text, missing in zip(given, wanted, strict=True):
        made = _calls(text, form)
        total += max(len(made), len(missing))
        for call in filter(missing.__contains__, made):
            missing.remove(call)
            right += 1
    return {"call_accuracy": right / total}


def _calls(text: str, form: CallForm) -> list[tuple[str, Any]]:
    calls = []
    for call in ReplyParser(ReasoningParser(False), CallParser(form, follows_text=True)).whole(text).calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
        calls.append((name, arguments))
    return calls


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
        values = answer.context, answer.text, text, _is_exact(text, answer.text), messages
        lines.append(json.dumps(dict(zip(_KEYS, values, strict=True)), ensure_ascii=False) + "\n")
    ownership.write_file(require_replaceable(out), "".join(lines).encode(), "-out")


class Samples:
    """What a model says to a few validation examples: at the end of a run and, in a fine-tune, at its start too."""

    def __init__(self, model: LanguageModel, template: Template, val: Data, count: int, is_finetune: bool) -> None:
        self._model, self._template, self._val, self._is_finetune = model.looped(), template, val, is_finetune
        self._is_deep = len(model.config.blocks) > MOST_UNROLLED_ON_CPU
        self.count = count if hosts.host_count() == 1 else 0  # The engine runs on one host only.

    def answers(self, weights: dict[str, jax.Array]) -> dict[str, str]:
        """By context. It copies no weight, and compiles what `write_best` will need."""
        samples = self._chosen()
        texts = self._texts(weights, samples, _BASE_SAMPLING)
        release_freed_memory()
        return {sample.context: text for sample, text in zip(samples, texts, strict=True)}

    def write_best(self, run: epath.Path, weights: dict[str, Any], base: Mapping[str, str]) -> list[dict[str, str]]:
        """Those of the `weights` of the run's best checkpoint, beside the `base` answers."""
        if not (samples := self._chosen()):
            return []
        rows = []
        for sample, text in zip(samples, self._texts(weights, samples, _SAMPLING), strict=True):
            before = {"base": base[sample.context]} if sample.context in base else {}
            rows.append({"context": sample.context, **before, "model": text, "expected": sample.expected})
        write_samples(run, rows)
        return rows

    def _chosen(self) -> list[Sample]:
        if not self._is_finetune:
            return self._prompts(self.count)
        # Each longer size of prompt needs programs of its own, which for a pretrained model take long to compile.
        candidates = self._prompts(_CANDIDATES * self.count)
        shortest = sorted(range(len(candidates)), key=lambda index: len(candidates[index].context))[: self.count]
        return [candidates[index] for index in sorted(shortest)]

    def _prompts(self, count: int) -> list[Sample]:
        """From each source of a mixture in turn."""
        caches = [cache for cache in caches_of(self._val) if cache.kind == self._val.kind]
        turns = itertools.zip_longest(*(sample_prompts(cache, count) for cache in caches))
        return [sample for turn in turns for sample in turn if sample][:count]

    def _texts(self, weights: dict[str, jax.Array], samples: list[Sample], sampling: Sampling) -> list[str]:
        """A deep model reads its weights once for several. For others, compiling a batch costs more than it saves."""
        loaded, waiting, jobs = LoadedModel(self._model, weights, self._template, Config(), 0, ""), samples[::-1], []
        engine = Engine(loaded, max(1, min(len(samples), _DEEP_SLOTS * self._is_deep)), shrinks=False)
        while waiting or engine.active:
            while waiting and engine.free_slots:
                jobs.append(engine.submit(waiting.pop().prompt, sampling))
            engine.step()
        return [job.text for job in jobs]
