"""Loads a model to generate with, and turns prompts into completions, whole or as they are written."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import jax

from reloom.data.examples import Message, Prompt, as_messages
from reloom.data.options import require_system
from reloom.errors import UserError
from reloom.generation.documents import answer_all
from reloom.generation.engine import Engine
from reloom.generation.job import Job, TokenLogprob
from reloom.generation.prefixes import PrefixCache
from reloom.generation.prompts import is_answered, within_history
from reloom.generation.replies import Call
from reloom.generation.settings import Sampling, default_length
from reloom.generation.tools import shown_tools
from reloom.models.language_model import LanguageModel
from reloom.parallel.sharding import make_mesh
from reloom.parallel.startup import start_for_inference
from reloom.store.loading import LoadedModel, load_model, with_max_length

logger = logging.getLogger(__name__)

_SLOTS = 8

Messages = Sequence[Any]  # Each a `Message`, or a dict with a role and content.


@dataclasses.dataclass(frozen=True)
class Completion:
    prompt: str
    text: str
    tokens: list[int]  # The new ids, without the end token.
    finish_reason: str  # 'stop' at the end token or a stop string, 'length' at `max_tokens`, or 'tool_calls'.
    logprobs: list[TokenLogprob] | None = None
    tool_calls: list[Call] | None = None  # In OpenAI's form. None unless tools were given.
    reasoning: str | None = None  # Apart from the text only under a constraint, or with tools.


class Generator:
    """Calls share nothing but weights and compiled code, so they may interleave, or run on several threads."""

    def __init__(self, loaded: LoadedModel, prefixes: PrefixCache | None = None) -> None:
        """With `prefixes`, calls reuse what earlier ones have read, and must come from one thread."""
        self.loaded, self._prefixes = loaded, prefixes

    @overload
    def generate(self, prompts: str, **sampling: Any) -> Completion: ...

    @overload
    def generate(self, prompts: list[str] | tuple[str, ...], **sampling: Any) -> list[Completion]: ...

    def generate(self, prompts: str | Iterable[str], **sampling: Any) -> Completion | list[Completion]:
        """A completion for a prompt, or a list for a list. The keywords are the fields of `Sampling`."""
        if isinstance(prompts, str):
            return self.generate([prompts], **sampling)[0]
        return list(self.completions(prompts, **sampling))

    def chat(self, messages: Messages, **sampling: Any) -> Completion:
        """The next answer in a conversation, given as `[{"role": "user", "content": "Hello"}, ...]`."""
        return next(self.completions([as_messages(messages)], **sampling))

    def completions(self, prompts: Iterable[str | Messages], **sampling: Any) -> Iterator[Completion]:
        """Like `generate`, but gives each completion as soon as it and those before it are ready.

        A prompt may also be a list of messages, as in `chat`.
        """
        checked = self._sampling(sampling, "")  # Even if there is no prompt.
        if checked.tools and checked.tool_choice == "auto" and not self.loaded.template.takes_tools:
            logger.warning("this model never learnt to call tools, so it is not shown them. Train it on calls first.")
        engine = Engine(self.loaded, _SLOTS, self._prefixes)
        waiting, unreported = enumerate(prompts, 1), []
        with contextlib.closing(engine):
            while True:
                while engine.free_slots and (numbered := next(waiting, None)):
                    label = f"prompt {numbered[0]}"
                    unreported.append((self._submit(engine, numbered[1], sampling, label), label))
                if not engine.active:
                    return
                engine.step()
                while unreported and unreported[0][0].finish_reason:
                    yield _completion(*unreported.pop(0))

    def ask(self, document: str, questions: Sequence[str], **sampling: Any) -> list[Completion]:
        """A completion for each question about a text, which is read once. The window grows to hold it."""
        if isinstance(questions, str):
            raise UserError("questions must be a list. Put a single one in brackets.")
        asked, settings = list(map(checked_text, questions)), self._sampling(sampling, "")
        if settings.tools:
            raise UserError("tools cannot be shown with a document. Leave out one of them.")
        jobs = answer_all(self.loaded, checked_text(document), asked, settings)
        return [_completion(job, f"question {number}") for number, job in enumerate(jobs, 1)]

    def stream(self, prompt: str | Messages, *, end: str = "", **sampling: Any) -> Iterator[str]:
        """The text of `generate` or `chat`, in pieces as it is written, and then `end`."""
        if sampling.get("tools"):
            raise UserError("stream gives only text, and would lose the calls. With tools, use chat.")
        engine = Engine(self.loaded, 1, self._prefixes)
        return _pieces(engine, self._submit(engine, prompt, sampling, "the prompt"), end)

    def _sampling(self, given: Mapping[str, Any], prompt: Prompt) -> Sampling:
        known = [field.name for field in dataclasses.fields(Sampling)]
        if unknown := [name for name in given if name not in known]:
            raise UserError(f"there is no setting {unknown[0]}. The settings are {', '.join(known)}.")
        template = self.loaded.template
        has_end = is_answered(template, prompt) or any(map(given.get, ("choices", "json_schema", "regex")))
        length = default_length(has_end, given.get("min_tokens"), given.get("ignore_eos"))
        return Sampling.of(template.sampling, **{"max_tokens": length, **given})

    def _submit(self, engine: Engine, prompt: str | Messages, sampling: Mapping[str, Any], label: str) -> Job:
        checked = checked_prompt(prompt)
        settings = self._sampling(sampling, checked)
        if tools := shown_tools(self.loaded.template, settings):
            checked = as_messages([Message("user", checked)] if isinstance(checked, str) else checked, tools)
        if not isinstance(checked, str):
            checked = within_history(self.loaded.template, checked)
        job = engine.submit(checked, settings)
        if job.prompt_was_cut:
            warn_of_cut(self.loaded.model, label, job.prompt_tokens)
        return job


def warn_of_cut(model: LanguageModel, label: str, kept: int) -> None:
    remedy = "" if model.why_not_longer() else " To read it all, raise -max_length."
    logger.warning(
        f"{label} is too long for the model's window of {model.max_len} tokens, "
        f"so it was cut from the left to {kept}.{remedy}"
    )


def _completion(job: Job, label: str) -> Completion:
    assert job.finish_reason
    _warn_if_unfinished(job, label)
    logprobs = None if job.sampling.logprobs is None else job.logprobs
    reasoning, text, calls = job.answer
    reason = "tool_calls" if calls and job.finish_reason == "stop" else job.finish_reason
    offered = None if job.sampling.tools is None else calls
    return Completion(job.prompt, text, job.tokens, reason, logprobs, offered, reasoning or None)


def _warn_if_unfinished(job: Job, label: str) -> None:
    """Unless the end was forbidden, so that this very length was asked for."""
    sampling = job.sampling
    if job.failure:
        logger.warning(f"the output for {label} is unfinished, since its constraint cannot be met: {job.failure}.")
    elif job.finish_reason == "length" and sampling.min_tokens < sampling.max_tokens and not sampling.ignore_eos:
        logger.warning(
            f"the output for {label} was cut at {sampling.max_tokens:,} tokens. For more, raise -max_tokens."
        )


def _pieces(engine: Engine, job: Job, end: str) -> Iterator[str]:
    parser = job.parser
    with contextlib.closing(engine):
        for ((_, text),) in iter(engine.step, []):
            if piece := parser.push(text, bool(job.finish_reason)).text if parser else text:
                yield piece
    if end:
        yield end
    _warn_if_unfinished(job, "the prompt")


def checked_prompt(prompt: object) -> Prompt:
    is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping | Message)
    return as_messages(prompt) if is_chat else checked_text(prompt)


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise UserError(f"Prompts and responses are strings, not {type(text).__name__}. Pass text.")
    return text


def load_for_generation(
    path: str | os.PathLike[str],
    checkpoint: str | int = "best",
    trust_code: bool = False,
    devices: int = 1,
    max_length: int | None = None,
    precision: str = "auto",
    quantize: str | None = None,
) -> LoadedModel:
    """With several `devices`, each holds a part of every matrix."""
    start_for_inference()
    present = jax.local_devices()
    if not isinstance(devices, int) or not 1 <= devices <= len(present):
        raise UserError(
            f"devices = {devices!r} is out of range: this machine has {len(present)} {present[0].platform} device(s). "
            f"Use a whole number from 1 to {len(present)}."
        )
    mesh = make_mesh(tensor=devices, devices=present[:devices]) if devices > 1 else None
    stored = load_model(path, checkpoint, trust_code, mesh, precision, quantize)
    loaded = with_max_length(stored, max_length)
    if loaded.model.max_len > stored.model.max_len and loaded.template.history:  # A longer window is for more turns.
        return dataclasses.replace(loaded, template=loaded.template.with_history(None))
    return loaded


def with_history(loaded: LoadedModel, history: int | None) -> LoadedModel:
    """The model with another limit on the earlier turns that it is shown. None keeps its own."""
    return loaded if history is None else dataclasses.replace(loaded, template=loaded.template.with_history(history))


def with_system(loaded: LoadedModel, system: str | None) -> LoadedModel:
    """The model with another system turn than its stored one. None keeps that, and an empty text removes it."""
    require_system(system)
    return dataclasses.replace(loaded, template=loaded.template.with_system(system))
