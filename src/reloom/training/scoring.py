"""Scores a stored model on every token of some files."""

import dataclasses
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reloom.checks import require_whole
from reloom.config.saved import saved_data_options
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import encode_sources, prepare
from reloom.errors import UserError
from reloom.parallel.mesh import make_mesh
from reloom.store.bundle import is_bundle
from reloom.store.loading import load_model
from reloom.training.evaluation import Evaluator, rows_for
from reloom.training.memory import explaining_exhaustion

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 4096


def score_files(
    directory: str,
    sources: Sequence[str] | None,
    reading: Mapping[str, Any],
    batch_size: int | None = None,
    checkpoint: str = "best",
    trust_code: bool = False,
) -> dict[str, Any]:
    """`reading` holds the input flags. Without `sources`, it scores what the run validated on."""
    if batch_size is not None:
        require_whole("-batch_size", batch_size, least=1)
    if not sources and is_bundle(directory):
        raise UserError("a bundle holds no data. Give -val the files to score.")
    mesh = make_mesh()
    loaded = load_model(directory, checkpoint, trust_code, mesh)
    saved, given = saved_data_options(loaded.config_text), {k: v for k, v in reading.items() if v is not None}
    with tempfile.TemporaryDirectory(prefix="reloom-") as scratch, explaining_exhaustion():
        if sources:
            cache = encode_sources(sources, DataOptions(**given), loaded.tokenizer, Path(scratch))
        else:
            cache = prepare(
                dataclasses.replace(saved, **given), TokenizerOptions(), Path(scratch), loaded.tokenizer
            ).val
        if cache.kind != loaded.kind:
            logger.warning(
                f"the model was trained on {loaded.kind}, but this is {cache.kind}. If that is wrong, give -format."
            )
        rows = rows_for(loaded.model, cache, loaded.tokenizer, saved.max_length, scoring=True)
        for note in rows.notes:
            logger.info(note.partition("; raise")[0].removesuffix(".") + ".")
        size = batch_size or max(1, _TOKENS_AT_ONCE // saved.max_length)
        score = Evaluator(loaded.model, rows, mesh, size).score(loaded.weights)
    names = ("loss", "perplexity", "accuracy", "bits_per_byte", "tokens", "bytes")
    return {**{name: getattr(score, name) for name in names}, "examples": rows.scored_examples, "step": loaded.step}
