"""`evaluate`: scores a stored model on every token of some files and, if asked, on its answers or by position."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from reloom.checks import require_whole
from reloom.data.answers import answers, limited
from reloom.data.cache import TokenCache
from reloom.data.mixture import Data, MixedCache, caches_of
from reloom.data.notes import ticking
from reloom.data.options import DataOptions
from reloom.data.prepare import encode_sources
from reloom.environment import require_memory
from reloom.errors import UserError, explaining_exhaustion
from reloom.evaluation.answers import (
    answer_expected,
    require_replaceable,
    score_answers,
    score_calls,
    score_labels,
    write_answers,
)
from reloom.evaluation.feedback import preference_figures, reward_figures, reward_to_score
from reloom.evaluation.loss import Evaluator, Score, losses_by_source, sequences_for
from reloom.evaluation.rewards import EXACT_MATCH
from reloom.layers.rounding import bytes_of
from reloom.parallel.sharding import make_mesh
from reloom.store.bundle import is_bundle
from reloom.store.loading import LoadedModel, with_max_length
from reloom.store.results import PositionLosses, RangeLoss, write_positions
from reloom.store.run_data import validation_data
from reloom.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 4096
_MEMORY_REMEDY = "Lower -batch_size or -max_length."
_FIGURES = ("loss", "perplexity", "accuracy", "bits_per_byte", "tokens", "bytes")


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags of `evaluate`. Without `val`, it scores what the run validated on."""

    directory: str
    val: Sequence[str] | None = None
    batch_size: int | None = None
    answers: bool = False
    limit: int | None = None
    out: str | None = None
    max_length: int | None = None
    by_position: bool = False
    reward: str | Callable[..., Any] | None = None
    trust_code: bool = False
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Fields of `DataOptions`.

    @classmethod
    def of(cls, directory: str, flags: Mapping[str, Any]) -> "Request":
        own = {field.name: flags[field.name] for field in dataclasses.fields(cls) if field.name in flags}
        return cls(directory, **own, reading={name: value for name, value in flags.items() if name not in own})

    def __post_init__(self) -> None:
        for name in ("batch_size", "limit"):
            if getattr(self, name) is not None:
                require_whole(f"-{name}", getattr(self, name), least=1)
        if not self.val and is_bundle(self.directory):
            raise UserError("a bundle holds no data. Give -val the files to score.")
        if self.out is not None:
            require_replaceable(self.out)


def score_model(loaded: LoadedModel, request: Request) -> dict[str, Any]:
    if request.reward == EXACT_MATCH and not request.val and not _is_rewarded(request):
        figures = score_model(loaded, dataclasses.replace(request, reward=None, answers=True))
        return figures | {"reward": figures[EXACT_MATCH]}
    answering = request.answers or request.out is not None
    length = request.max_length or loaded.settings.by_key()["data.max_length"]
    loaded = with_max_length(loaded, request.max_length)
    with tempfile.TemporaryDirectory(prefix="reloom-") as scratch, explaining_exhaustion(_MEMORY_REMEDY):
        cache, of_feedback = _with_feedback(loaded, request, length, Path(scratch))
        if of_feedback and not cache.n_answers and not answering:
            return of_feedback | {"examples": min(len(cache), request.limit or len(cache)), "step": loaded.step}
        if answering and not cache.n_answers:
            raise UserError("-answers needs pairs or conversations, and this data is plain text. Give -val some.")
        if cache.kind != loaded.kind:
            logger.warning(
                f"the model was trained on {loaded.kind}, but this is {cache.kind}. If that is wrong, give -format."
            )
        if request.limit:
            cache = _limited(cache, request.limit, Path(scratch))
        sequences = sequences_for(loaded.model, cache, loaded.tokenizer, length, scoring=True)
        for note in sequences.notes:
            logger.info(note.partition("; raise")[0].removesuffix(".") + ".")
        size = request.batch_size or max(1, _TOKENS_AT_ONCE // length)
        evaluator = Evaluator(
            loaded.model, sequences, _mesh_of(loaded), size, None, jnp.dtype(loaded.precision), request.by_position
        )
        with ticking("Compiling"):
            evaluator.compile(loaded.weights)
        if jax.default_backend() == "cpu":
            needed = evaluator.temporary_bytes() * jax.local_device_count()
            require_memory(needed + bytes_of(loaded.weights), "scoring a batch", _MEMORY_REMEDY)
        score = evaluator.score(loaded.weights, "Scoring")
        figures = {name: getattr(score, name) for name in _FIGURES} | losses_by_source(score, "loss") | of_feedback
        figures |= {"examples": sequences.scored_examples, "step": loaded.step}
        figures |= {} if loaded.divergence is None else {"kl_divergence": loaded.divergence}
        if request.by_position:
            losses = PositionLosses(loaded.step, length, _range_losses(score))
            figures |= losses.to_json()
            if not is_bundle(request.directory):
                write_positions(RunFolder(request.directory).path, losses)
        if answering or (loaded.template.choices and cache.n_answers):
            expected = [answer for part in caches_of(cache) for answer in answers(part)]
            given, right = answer_expected(loaded, expected), [answer.text for answer in expected]
            texts = [answer.text for answer in given]
            figures |= score_answers(texts, right) | score_calls(texts, right, loaded.template.call_form)
            if loaded.template.choices:
                figures |= score_labels(given, right, loaded.template.calibration)
            if request.out is not None:
                write_answers(request.out, expected, texts)
    return figures


def _range_losses(score: Score) -> list[RangeLoss]:
    return [
        RangeLoss(span.start, span.stop, part.tokens, part.loss, part.bits_per_byte)
        for span, part in score.by_position.items()
        if part.tokens
    ]


def _encoded(loaded: LoadedModel, request: Request, scratch: Path, **reading: Any) -> Data:
    if request.val:
        options = DataOptions(**{**request.reading, **reading})
        return encode_sources(request.val, options, loaded.tokenizer, scratch, loaded.template)
    return validation_data(RunFolder(request.directory), loaded.template, request.reading, scratch)


def _with_feedback(loaded: LoadedModel, request: Request, length: int, scratch: Path) -> tuple[Data, dict[str, float]]:
    """The data, and the figures that its prompts or its bad answers allow."""
    folder = None if is_bundle(request.directory) else RunFolder(request.directory)
    spec = folder.read_spec() if folder else None
    try:
        if reward := reward_to_score(request.reward, spec, request.trust_code):
            if not request.val and not _is_rewarded(request):
                raise UserError("only a run of grpo keeps its prompts' columns. Give -val the prompts for -reward.")
            prompts = _encoded(loaded, request, scratch, feedback="prompts")
            assert isinstance(prompts, TokenCache)
            return prompts, reward_figures(loaded, prompts, reward, spec, length, request.limit)
    except UserError as error:
        if request.reward or not request.val:
            raise
        logger.warning(f"the run's own reward is left out: {error}")  # This may be data of another kind.
    data = rated = _encoded(loaded, request, scratch)
    if request.val and isinstance(data, TokenCache) and data.unused_feedback:
        with contextlib.suppress(UserError):  # No two answers may differ.
            rated = _encoded(loaded, request, scratch, feedback=data.unused_feedback, skip_bad_lines=True)
    if isinstance(rated, TokenCache) and rated.n_rated:
        return data, preference_figures(loaded, rated, folder, _mesh_of(loaded), length, request.limit)
    return data, {}


def _is_rewarded(request: Request) -> bool:
    return (spec := RunFolder(request.directory).read_spec()) is not None and spec.objective == "grpo"


def _limited(data: Data, count: int, scratch: Path) -> Data:
    """The sources of a mixture share the count evenly, with at least one example each."""
    if not isinstance(data, MixedCache):
        return limited(data, count, scratch)
    size = len(data.caches)
    counts = [max(1, (count + size - 1 - index) // size) for index in range(size)]
    caches = {name: limited(cache, n, scratch) for (name, cache), n in zip(data.caches.items(), counts, strict=True)}
    return MixedCache(caches, data.shares)


def _mesh_of(loaded: LoadedModel) -> Mesh:
    placed = jax.tree.leaves(loaded.weights)[0].sharding
    mesh = getattr(placed, "mesh", None)
    return mesh if isinstance(mesh, Mesh) else make_mesh(devices=list(placed.device_set))
