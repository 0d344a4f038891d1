"""Imports a stock Trax language model from its checkpoint, gin file and SentencePiece model."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reloom.compat import trax
from reloom.config import saved, session, statements
from reloom.config.legacy import axial_length, modernise
from reloom.config.registry import parameters
from reloom.config.settings import tokenizer_options
from reloom.config.statements import Binding, Config, Reference, bound
from reloom.convert.trax_pickle import read_checkpoint
from reloom.convert.trax_vocabulary import adapt_tokenizer, grow
from reloom.data.template import plain_template
from reloom.errors import UserError
from reloom.models.resolving import model_from
from reloom.models.stock import StockModel
from reloom.store.stored import StoredWeights, differences, summarise

logger = logging.getLogger(__name__)

_USUAL_MODELS = ("ReformerLM", "TransformerLM")
_NOT_THE_MODEL = ("run", "data", "tokenizer")


@dataclasses.dataclass(frozen=True)
class TraxOptions:
    """The flags of `reloom import` that describe a Trax checkpoint."""

    config: str | None = None
    tokenizer: str | None = None
    gin: Sequence[str] = ()
    end_id: int | None = None
    separator_id: int | None = None


def read_trax(checkpoint: Path, options: TraxOptions, trust_code: bool = False) -> StoredWeights:
    gin_file = _companion(checkpoint, options.config, "config.gin", "-config")
    tokenizer_file = _companion(checkpoint, options.tokenizer, "bpe.model", "-tokenizer")
    arrays, step = read_checkpoint(checkpoint)
    vocab_size = next((len(array) for array in arrays if array.ndim == 2), 0)  # The embedding comes first.
    if not vocab_size:
        raise UserError(f"{checkpoint} holds no embedding, so it is not a language model's. Check -from.")

    written = statements.read(gin_file.resolve())
    for binding in options.gin:
        written += statements.parse(binding, f"-gin {binding!r}")
    written = statements.expand_macros(written)
    config = _with_model(modernise(written), written, gin_file)
    symbols = tokenizer_options(config.where(lambda binding: binding.key == "tokenizer.symbols")).symbols
    tokenizer = adapt_tokenizer(tokenizer_file, vocab_size, options.end_id, symbols)

    config, weights = _match(_model_part(config, trust_code), arrays, vocab_size, checkpoint)
    model, settings = _build(config, tokenizer.vocab_size)
    weights = {name: grow(weights[name], weight.shape) for name, weight in model.weight_shapes().items()}
    if options.separator_id is not None:
        if not 0 <= options.separator_id < vocab_size:
            raise UserError(f"-separator_id must be from 0 to {vocab_size - 1}, not {options.separator_id}.")
        embedding = weights[next(name for name in _in_trax_order(model) if weights[name].ndim == 2)]
        embedding[tokenizer.special.sep] = embedding[options.separator_id]

    if tokenizer.special.end < vocab_size:
        logger.info(f"Generation will end at id {tokenizer.special.end}. If training used another, give it as -end_id.")
    else:
        logger.info("The tokenizer has no end piece, so generation will run to -max_tokens. -end_id names one.")
    if model.has_lsh:
        logger.warning(
            "Trax's LSH attention hashes at random, so this model's logits will be close to Trax's, not equal."
        )
    template = plain_template("text" if options.separator_id is None else "pairs", tokenizer)
    return StoredWeights(weights, template, settings, step, model.config)


def _companion(checkpoint: Path, given: str | None, usual_name: str, flag: str) -> Path:
    path = Path(given).expanduser() if given else checkpoint.with_name(usual_name)
    if not path.is_file():
        raise UserError(f"a Trax checkpoint needs its {usual_name}, and {path} is not a file. Name it with {flag}.")
    return path


def _with_model(config: Config, written: Config, gin_file: Path) -> Config:
    """A script that builds its model itself leaves it out of gin, but binds its sizes."""
    if config.find("run.model"):
        return config
    named = {binding.selector.rpartition(".")[2] for binding in written.bindings}.intersection(_USUAL_MODELS)
    if len(named) != 1:
        raise UserError(f"{gin_file} names no model. Add one, as in -gin 'train.model = @trax.models.ReformerLM'.")
    return config + bound({"run.model": Reference(f"trax.models.{named.pop()}")}, str(gin_file))


def _model_part(config: Config, trust_code: bool) -> Config:
    """Leaves out the old project's input pipeline and optimizer, whose modules may be long gone."""
    imports = tuple(i for i in config.imports if trust_code and i.module.partition(".")[0] != "trax")
    skipped_imports = [i.module for i in config.imports if i not in imports and not i.module.startswith("trax")]

    def is_known(binding: Binding) -> bool:
        if binding.selector in _NOT_THE_MODEL:
            return binding.key in ("run.model", "data.max_length")
        try:
            module = session.registered(binding.selector, binding.where).wrapped.__module__
        except UserError as error:
            if "ambiguous" in str(error):
                raise
            unknown.add(binding.selector)
            return False
        return not module.startswith(("trax.data", "trax.optimizers", "trax.supervised", "reloom.optimizers"))

    unknown: set[str] = set()
    with session.in_force(Config(imports)):
        config = Config(imports, config.where(is_known).bindings)
    if skipped_imports:
        logger.info(f"Not importing {', '.join(skipped_imports)}. If the model needs that code, add -trust_code.")
    if unknown:
        logger.info(f"Ignoring the settings of {', '.join(sorted(unknown))}, which today's Trax does not have.")
    config = config if trust_code else saved.confined(config)
    reference = config.values_of("run")["model"]
    if not isinstance(reference, Reference):
        raise UserError(f"train.model = {reference!r} is not a reference. Write it as @trax.models.ReformerLM.")
    if config.find("data.max_length"):
        return config
    max_len = parameters(session.registered(reference.name, "train.model").wrapped).get("max_len")
    own = [b.value for b in config.bindings if b.parameter == "max_len" and reference.name.endswith(b.selector)]
    length = own[-1] if own else max_len.default if max_len else None
    return config + bound({"data.max_length": length} if isinstance(length, int) else {}, "Trax's default")


def _build(config: Config, vocab_size: int) -> tuple[StockModel, Config]:
    model, settings = model_from(config, vocab_size)
    if not isinstance(model, StockModel):
        raise UserError(f"{model.name} is Reloom's own model, not Trax's. Give -config the checkpoint's gin file.")
    return model, settings


def _match(
    config: Config, arrays: list[np.ndarray], vocab_size: int, checkpoint: Path
) -> tuple[Config, dict[str, np.ndarray]]:
    """The reading of the config whose weights have the checkpoint's shapes, and those weights by name."""
    axial = [b for b in config.bindings if b.parameter == "pos_type" and b.value == "axial"]
    # Trax 1.4 trains with plain positions where only the axial shape is bound; earlier releases obeyed it.
    plain = config + Config(bindings=tuple(dataclasses.replace(binding, value=None) for binding in axial))
    reports = []
    for reading in (config + axial_length(config), plain) if axial else (config,):
        model = _build(reading, vocab_size)[0]
        wanted = model.weight_shapes()
        names = [*_in_trax_order(model), *(f"extra weight {index + 1}" for index in range(len(arrays)))]
        weights = dict(zip(names, arrays, strict=False))
        for name, weight in wanted.items():
            if name in weights and weights[name].shape == (1, *weight.shape):  # As older position tables are.
                weights[name] = weights[name][0]
        reports.append(differences(weights, wanted))
        if not reports[-1]:
            return reading, weights
    problems = summarise(min(reports, key=len))
    raise UserError(
        f"the weights in {checkpoint} do not fit the model of its gin file:{problems}\n"
        "Give -config the file that it was trained with, and -gin any size that was set in code."
    )


def _in_trax_order(model: StockModel) -> list[str]:
    """Trax lists a dict's weights in insertion order, which is lost once they have passed through JAX."""

    def names(tree: Any, path: tuple[str, ...]) -> Iterator[str]:
        if isinstance(tree, dict | list | tuple):
            for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
                yield from names(branch, (*path, str(key)))
        elif hasattr(tree, "shape"):
            yield ".".join(path) or "weight"

    found: list[str] = []
    row = trax.shapes.ShapeDtype((1, model.max_len), jnp.int32)
    jax.eval_shape(lambda: found.extend(names(model.stock.layer.init(row, rng=jax.random.PRNGKey(0))[0], ())))
    return found
