"""Imports a stock Trax language model from its checkpoint, gin file and SentencePiece model."""

import dataclasses
import gzip
import itertools
import logging
import pickle
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from reloom.compat import trax
from reloom.config import session, statements, trust
from reloom.config.registry import parameters
from reloom.config.settings import tokenizer_options
from reloom.config.statements import Binding, Config, Reference, bound
from reloom.config.trax_files import axial_length, modernise
from reloom.data.templates import plain_template
from reloom.data.tokenizer import (
    MODEL_FILE,
    SPECIAL_PIECES,
    ModelProto,
    SentencePieceTokenizer,
    Tokenizer,
    tokenizer_from_files,
)
from reloom.errors import UserError
from reloom.models.resolving import model_from
from reloom.models.stock import StockModel
from reloom.store.stored import StoredWeights, differences, summarise

logger = logging.getLogger(__name__)

_USUAL_MODELS = ("ReformerLM", "TransformerLM")
_NOT_THE_MODEL = ("run", "data", "tokenizer")
_Piece = ModelProto.SentencePiece
_END = SPECIAL_PIECES[-1]
_ADDED_LOGIT_GAP = 20.0  # Low enough not to show in float32 probabilities, and near enough for fine-tuning to undo.
_UNREADABLE = (pickle.UnpicklingError, EOFError, zlib.error, gzip.BadGzipFile, MemoryError, OverflowError)
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError)
_SHARDING_VERSION = "Oct-28-2020"  # How Trax 1.3.7 stamps a checkpoint.


@dataclasses.dataclass(frozen=True)
class TraxOptions:
    """The flags of `reloom import` that describe a Trax checkpoint."""

    config: str | None = None
    tokenizer: str | None = None
    gin: Sequence[str] = ()
    end_id: int | None = None
    separator_id: int | None = None


def read(checkpoint: Path, options: TraxOptions, trust_code: bool = False) -> StoredWeights:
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
    weights = {name: _grown(weights[name], weight.shape) for name, weight in model.weight_shapes().items()}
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
    config = config if trust_code else trust.confined(config)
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


def adapt_tokenizer(path: Path, vocab_size: int, end_id: int | None, symbols: Mapping[str, str] | None) -> Tokenizer:
    """Ids below `vocab_size` keep their meaning. The framing ids that the model lacks come after them."""
    content = path.read_bytes()
    try:
        tokenizer_from_files({MODEL_FILE: content})
    except UserError:
        raise UserError(f"{path} is not a SentencePiece model. Give -tokenizer the model's bpe.model.") from None
    proto = ModelProto.FromString(content)
    if len(proto.pieces) > vocab_size:
        raise UserError(
            f"{path} has {len(proto.pieces)} pieces, but the checkpoint has embeddings for {vocab_size}. "
            "Give -tokenizer the file that the model was trained with."
        )
    _name_end(proto, end_id)
    symbols = dict(symbols or {})
    for piece in proto.pieces:
        # A prompt could spell such a piece in Trax. Under its own name it would become a framing id, which none can.
        if piece.type == _Piece.USER_DEFINED and piece.piece in SPECIAL_PIECES and piece.piece != _END:
            spelling, piece.piece = piece.piece, f"<trax:{piece.piece[1:]}"
            symbols[piece.piece] = spelling
    for token in range(len(proto.pieces), vocab_size):
        proto.pieces.add(piece=f"<unused:{token}>", type=_Piece.CONTROL)
    return SentencePieceTokenizer(proto.SerializeToString(), symbols)


def _name_end(proto: ModelProto, end_id: int | None) -> None:
    """The end is the chosen id, else an <end> piece, else SentencePiece's own end of sentence."""
    ids = {piece.piece: token for token, piece in enumerate(proto.pieces) if piece.type != _Piece.UNKNOWN}
    if end_id is None:
        end_id = ids.get(_END, ids.get(proto.trainer_spec.eos_piece))
        if end_id is None:
            return
    if end_id not in ids.values() or proto.pieces[end_id].type == _Piece.BYTE:
        raise UserError(f"-end_id {end_id} is the unknown id, a byte or outside the vocabulary. Give another id.")
    if _END in ids:
        proto.pieces[ids[_END]].piece = "<trax:end>"
    proto.pieces[end_id].piece = _END


def _grown(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gives added ids the mean of the others. With a lowered bias, their logits stay far below the largest."""
    axes = [axis for axis, (old, new) in enumerate(itertools.zip_longest(weight.shape, shape)) if old != new]
    if not axes:
        return weight
    if len(axes) > 1 or weight.ndim != len(shape):
        raise UserError("this model's head cannot take added ids. Only a dense head can be imported.")
    (axis,) = axes
    mean = weight.mean(axis, keepdims=True) - (_ADDED_LOGIT_GAP if weight.ndim == 1 else 0)
    return np.concatenate([weight, np.repeat(mean, shape[axis] - weight.shape[axis], axis)], axis, dtype=np.float32)


# A checkpoint is a pickle. It is read without importing or calling anything that it names, NumPy's own unpickling
# included: arrays are rebuilt from their bytes, and only with numeric types.


class _Ignored:
    """Stands for what a checkpoint holds besides weights: its history, its input signature and lone numbers."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _Bfloat16:
    pass


class _Dtype:
    def __init__(self, code: Any, *flags: Any) -> None:
        self.code, self.byte_order = "u2" if code is _Bfloat16 else code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def resolve(self) -> np.dtype:
        if not re.fullmatch(r"[<>=|](?:[biuf]\d|V2)", spelling := self.byte_order + self.code):
            raise ValueError(f"it holds an array of type {self.code}")
        return np.dtype(spelling)


class _Array:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.fill(data, dtype, shape, "F" if is_fortran else "C")

    def fill(self, data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> "_Array":
        self.value = np.frombuffer(data, dtype.resolve()).reshape(shape, order=order)
        return self


def _from_buffer(*arguments: Any) -> _Array:
    return _Array().fill(*arguments)


def _from_jax(function: Any, arguments: Any, state: tuple[Any, ...], *abstract_value: Any) -> _Array:
    array = _Array()
    array.__setstate__(state)
    return array


_NUMPY_NAMES = {"multiarray._reconstruct": _Array, "multiarray.scalar": _Ignored, "numeric._frombuffer": _from_buffer}
_STAND_INS: dict[str, Any] = {
    **{f"numpy.{core}.{name}": target for core in ("core", "_core") for name, target in _NUMPY_NAMES.items()},
    **{f"{module}.bfloat16": _Bfloat16 for module in ("ml_dtypes", "jaxlib.xla_extension")},
    **{f"numpy.{name}": _Ignored for name in ("ndarray", "int32", "int64", "float32", "float64")},
    **{f"{module}.History": _Ignored for module in ("trax.history", "trax.supervised.history")},
    "numpy.dtype": _Dtype,
    "jax._src.array._reconstruct_array": _from_jax,
    "jax._src.device_array.reconstruct_device_array": _from_jax,
    "trax.shapes.ShapeDtype": _Ignored,
    "trax.supervised.trainer_lib.OptState": _Ignored,
    "collections.defaultdict": _Ignored,
    "collections.OrderedDict": _Ignored,
    "builtins.list": _Ignored,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, path: Path) -> None:
        super().__init__(file)
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS:
            raise UserError(
                f"{self._path} asks for {module}.{name}, which is no part of a Trax checkpoint, so it was not loaded. "
                "If you trust the file, load it in Trax and save the model alone with `model.save_to_file`."
            )
        return _STAND_INS[f"{module}.{name}"]


def read_checkpoint(path: Path) -> tuple[list[np.ndarray], int]:
    """The weights as float32, in Trax's order, and the step."""
    try:
        with gzip.open(path) as file:
            content = _Unpickler(file, path).load()
            file.read()  # Gzip compares its checksum only at the end.
        if not isinstance(content, dict) or "flat_weights" not in content:
            raise ValueError("it has no flat_weights, which Trax has written since 1.3")
        flat, step = content["flat_weights"], content.get("step")
        arrays = _read_beside(path, content) if isinstance(flat, int) else _values(flat)
        return [_as_float32(array) for array in arrays], step if isinstance(step, int) else 0
    except _UNREADABLE + _MALFORMED as error:
        raise _damaged(path, error) from None


def _values(weights: Any) -> list[np.ndarray]:
    """Trax 1.3.7 writes a bfloat16 array as a pair: its bits, and the type's name."""
    return [(item[0] if isinstance(item, tuple) else item).value for item in weights if item is not None]


def _read_beside(path: Path, content: dict[str, Any]) -> list[np.ndarray]:
    """`Loop` keeps the weights in a second file. Trax itself reads a truncated one without a word."""
    places = [path.with_name(path.name.removesuffix(".pkl.gz") + ".weights.npy.gz"), path.with_name(f"{path.name}.npy")]
    source = next((place for place in places if place.is_file()), None)
    if source is None:
        if content.get("version_timestamp") == _SHARDING_VERSION or Path(f"{path}.shard0").is_file():
            return [array for number in range(content["flat_weights"]) for array in _read_shard(path, number)]
        raise _missing(path, places[0])
    arrays = []
    try:
        with gzip.open(source) as file:
            while file.peek(1):
                arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    except _UNREADABLE + _MALFORMED as error:
        raise _damaged(source, error) from None
    return arrays


def _read_shard(path: Path, number: int) -> list[np.ndarray]:
    """The memory-efficient trainer of Trax 1.3.7 spreads the weights over pickles, and `flat_weights` counts them."""
    shard = Path(f"{path}.shard{number}")
    if not shard.is_file():
        raise _missing(path, shard)
    try:
        with shard.open("rb") as file:
            return _values(_Unpickler(file, shard).load())
    except _UNREADABLE + _MALFORMED as error:
        raise _damaged(shard, error) from None


def _as_float32(array: np.ndarray) -> np.ndarray:
    is_bfloat16 = array.dtype.kind in "uV" and array.dtype.itemsize == 2  # Trax saves its bits as uint16.
    return (array.view(ml_dtypes.bfloat16) if is_bfloat16 else array).astype(np.float32)


def _missing(path: Path, part: Path) -> UserError:
    return UserError(f"{path} keeps weights in {part.name}, which is missing. Copy it to the same folder.")


def _damaged(path: Path, error: BaseException) -> UserError:
    return UserError(f"{path} is damaged, or is not a Trax checkpoint ({error}). Copy it again.")
