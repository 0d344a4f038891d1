"""A model's greedy answers: all of them for `evaluate`, beside the expected ones, and a few samples for a run."""

import contextlib
import itertools
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from reloom.config.statements import Config
from reloom.data.answers import Answer, Sample, answers, sample_prompts
from reloom.data.examples import Prompt
from reloom.data.mixture import Data, caches_of
from reloom.data.notes import counted, progress
from reloom.data.templates import Template
from reloom.data.templates.forms import CallForm
from reloom.environment import release_freed_memory
from reloom.errors import UserError
from reloom.evaluation.classes import calibrated, calibration_error, fit_calibration, score_classes
from reloom.generation.engine import Engine
from reloom.generation.job import Job
from reloom.generation.prompts import within_history
from reloom.generation.replies import CallParser, ReasoningParser, ReplyParser
from reloom.generation.settings import Sampling
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel
from reloom.parallel import hosts
from reloom.store import files, ownership
from reloom.store.loading import LoadedModel
from reloom.store.results import write_classes, write_samples

logger = logging.getLogger(__name__)

_MOST_SLOTS, _DEEP_SLOTS = 32, 4
_CACHED_TOKENS = 8192  # Over all slots, to bound the cache's memory.
_FEWEST_TOKENS = 128
_KEYS = ["context", "expected", "answer", "exact_match", "messages"]
_SAMPLING = Sampling(temperature=0, max_tokens=48)
_BASE_SAMPLING = Sampling(temperature=0, max_tokens=32)  # A base model seldom stops by itself.
_CALIBRATING_ANSWERS, _CALIBRATING_FLOPS = (30, 2000), 2e12  # The fewest and the most; half a minute of a laptop.
_CANDIDATES = 6  # For each sample of a fine-tune, which shows the shortest.


class Given(NamedTuple):
    text: str
    logprob: float  # Under a constraint, among the answers that it allows.
    is_cut: bool


def answer_all(loaded: LoadedModel, prompts: Sequence[Prompt], settings: Sequence[Sampling]) -> list[Given]:
    """In batches. Each prompt is shown as `generate` would show it."""
    encode, template = loaded.tokenizer.encode, loaded.template
    shown = [prompt if isinstance(prompt, str) else within_history(template, prompt) for prompt in prompts]
    lengths = [len(encode(x if isinstance(x, str) else "".join(turn.content for turn in x))) for x in shown]
    # Prompts of like length share a batch, whose cache is as long as its longest needs.
    waiting = sorted(range(len(shown)), key=lengths.__getitem__, reverse=True)
    engine, places, given, cut = Engine(loaded, _MOST_SLOTS), dict[Job, int](), dict[int, Given](), 0
    with progress("Answering", len(shown), "answers") as advance:
        while waiting or engine.active:
            while waiting and engine.free_slots and engine.active * lengths[waiting[-1]] <= _CACHED_TOKENS:
                index = waiting.pop()
                places[engine.submit(shown[index], settings[index])] = index
            for job in [job for job, _ in engine.step() if job.finish_reason]:
                logprob = sum(token.logprob or 0 for token in job.logprobs)
                text = job.text if job.sampling.tools else job.answer.text  # Calls are compared as they are written.
                given[places.pop(job)] = Given(text, logprob, job.finish_reason == "length")
                cut += job.prompt_was_cut
                advance(1)
    if cut:
        logger.warning(f"{counted(cut, 'context')} did not fit the model's window, and lost the earliest part.")
    return [given[index] for index in range(len(shown))]


def answer_expected(loaded: LoadedModel, expected: Sequence[Answer]) -> list[Given]:
    """Greedily, with no penalty. A long expected answer allows more tokens."""

    def settings(answer: Answer) -> Sampling:
        most = max(_FEWEST_TOKENS, 2 * len(loaded.tokenizer.encode(answer.text)))
        tools = answer.messages[0].fields.get("tools") if answer.messages else None
        return Sampling(temperature=0, max_tokens=most, tools=tools, logprobs=0 if loaded.template.choices else None)

    return answer_all(loaded, [answer.messages for answer in expected], list(map(settings, expected)))


def score_labels(given: Sequence[Given], expected: Sequence[str], calibration: Sequence[float]) -> dict[str, Any]:
    texts, confidences = [answer.text for answer in given], calibrated([x.logprob for x in given], calibration)
    error = calibration_error(confidences, list(map(_is_exact, texts, expected)))
    return {"calibration_error": error, **score_classes(texts, expected)}


def calibrate(run: epath.Path, best: LoadedModel, val: Data, is_held_out: bool) -> dict[str, float]:
    """Gives a run with choices its calibration and the figures of each class. Returns those to report."""
    if not val.n_answers:
        return {}
    flops, caches = best.model.flops_per_token(1) / 3 * val.n_tokens / val.n_answers, caches_of(val)
    count = math.ceil(np.clip(_CALIBRATING_FLOPS / flops, *_CALIBRATING_ANSWERS) / len(caches))
    expected = [answer for cache in caches for answer in answers(cache, count)]
    given = answer_expected(best, expected)
    texts, labels = [answer.text for answer in given], [answer.text for answer in expected]
    right = list(map(_is_exact, texts, labels))
    figures = {"step": best.step, "exact_match": sum(right) / len(right), **score_classes(texts, labels)}
    calibration = fit_calibration([answer.logprob for answer in given], right) if is_held_out else ()
    write_classes(run, figures | {"calibration": calibration})
    return {"val_exact_match": figures["exact_match"], "val_macro_f1": figures["macro_f1"], "val_answers": len(right)}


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
