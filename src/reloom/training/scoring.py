"""Scores a stored model on every token of some files."""

import dataclasses
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh, NamedSharding

from reloom.checks import require_whole
from reloom.config.saved import saved_data_options
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import encode_sources, prepare
from reloom.errors import UserError
from reloom.parallel.mesh import make_mesh
from reloom.store.bundle import is_bundle
from reloom.store.loading import LoadedModel
from reloom.store.run_folder import RunFolder
from reloom.training.evaluation import Evaluator, rows_for
from reloom.training.memory import explaining_exhaustion

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 4096


def score_model(
    loaded: LoadedModel,
    directory: str,
    sources: Sequence[str] | None,
    reading: Mapping[str, Any],
    batch_size: int | None = None,
) -> dict[str, Any]:
    """`reading` holds the input flags. Without `sources`, it scores what the run validated on."""
    if batch_size is not None:
        require_whole("-batch_size", batch_size, least=1)
    if not sources and is_bundle(directory):
        raise UserError("a bundle holds no data. Give -val the files to score.")
    saved, given = saved_data_options(loaded.config_text), {k: v for k, v in reading.items() if v is not None}
    with tempfile.TemporaryDirectory(prefix="reloom-") as scratch, explaining_exhaustion():
        if sources:
            cache = encode_sources(sources, DataOptions(**given), loaded.tokenizer, Path(scratch), loaded.template)
        else:
            cache = prepare(
                dataclasses.replace(_after_a_move(saved, directory), **given),
                TokenizerOptions(),
                Path(scratch),
                loaded.tokenizer,
                loaded.template,
            ).val
        if cache.kind != loaded.kind:
            logger.warning(
                f"the model was trained on {loaded.kind}, but this is {cache.kind}. If that is wrong, give -format."
            )
        rows = rows_for(loaded.model, cache, loaded.tokenizer, saved.max_length, scoring=True)
        for note in rows.notes:
            logger.info(note.partition("; raise")[0].removesuffix(".") + ".")
        size = batch_size or max(1, _TOKENS_AT_ONCE // saved.max_length)
        score = Evaluator(loaded.model, rows, _mesh_of(loaded), size).score(loaded.weights)
    names = ("loss", "perplexity", "accuracy", "bits_per_byte", "tokens", "bytes")
    return {**{name: getattr(score, name) for name in names}, "examples": rows.scored_examples, "step": loaded.step}


def _mesh_of(loaded: LoadedModel) -> Mesh:
    placed = next(iter(loaded.weights.values())).sharding
    return placed.mesh if isinstance(placed, NamedSharding) else make_mesh(devices=list(placed.device_set))


def _after_a_move(saved: DataOptions, directory: str) -> DataOptions:
    """Records that were given in Python lie in the run folder, wherever that is now."""
    records = RunFolder(directory).cache_dir.with_name("records")

    def found(sources: str | Sequence[str] | None) -> str | Sequence[str] | None:
        if isinstance(sources, list) and (kept := records / Path(sources[0]).name).is_file():
            return [str(kept)]
        return sources

    return dataclasses.replace(saved, train=found(saved.train), val=found(saved.val))
