"""Between our weights and a family's tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from reloom.convert.families import Family
from reloom.convert.lazy import FileTensor, LazyWeight
from reloom.errors import UserError
from reloom.layers.specs import Specs
from reloom.store.stored import differences, summarise

EMBEDDING, HEAD, HUB_HEAD = "tokens.embedding", "head.kernel", "lm_head.weight"
_ROWS_AT_ONCE = 8192


class Module(NamedTuple):
    """One of their modules, and the columns of our layer that it holds."""

    name: str
    part: str  # Empty if it is the whole layer.
    columns: slice


def modules(family: Family, specs: Specs, layer: str) -> list[Module]:
    if layer == "head":
        return [Module("lm_head", "", slice(None))]
    if layer in family.layers:
        return [Module(f"{family.body}.{family.layers[layer]}", "", slice(None))]
    _, number, within = layer.split(".", 2)
    block, theirs = f"{family.body}.{family.blocks}.{number}", family.block_layers[within]
    if isinstance(theirs, str):
        return [Module(f"{block}.{theirs}", "", slice(None))]
    found, start = [], 0
    for part, width in specs[f"{layer}.kernel"].parts:
        found.append(Module(f"{block}.{theirs[part]}", part, slice(start, start + width)))
        start += width
    return found


def hub_tensors(
    family: Family, specs: Specs, weights: Mapping[str, Any], vocab_size: int
) -> Iterator[tuple[str, np.ndarray]]:
    """One at a time, so that a writer need not hold them all."""
    for name in specs:
        weight = np.asarray(weights[name])
        if offset := _offset(family, name):
            weight = weight.astype(np.float32) - np.float32(offset)
        for theirs, part in _split(family, specs, name, weight):
            yield theirs, np.ascontiguousarray(part[:vocab_size] if name in (EMBEDDING, HEAD) else part)


def our_weights(
    family: Family, specs: Specs, tensors: Mapping[str, FileTensor], vocab_size: int, source: str
) -> dict[str, LazyWeight]:
    """`vocab_size` is that of config.json. Every tensor must be used, and have the shape that the config implies."""
    names: dict[str, list[str]] = {}
    wanted = {}
    for name, spec in specs.items():
        for theirs, part in _split(family, specs, name, np.broadcast_to(0, spec.shape)):
            wanted[theirs] = (vocab_size, *part.shape[1:]) if name in (EMBEDDING, HEAD) else part.shape
            names.setdefault(name, []).append(theirs)
    if problems := shape_differences(tensors, wanted):
        raise UserError(f"the weights of {source} do not fit its config.json:{summarise(problems)}")
    return {
        name: LazyWeight(
            [tensors[theirs] for theirs in names[name]], spec.shape, _is_transposed(family, name), _offset(family, name)
        )
        for name, spec in specs.items()
    }


def tidied(family: Family, stored: Mapping[str, FileTensor], tied: bool) -> tuple[dict[str, FileTensor], bool]:
    """The tensors under their full names, without constants or a second copy of the embedding; and whether tied."""
    tensors, embedding = {}, f"{family.body}.{family.layers['tokens']}.weight"
    is_bare = not any(name.startswith(f"{family.body}.") for name in stored)  # Saved without its head.
    for name, tensor in stored.items():
        if not name.endswith(family.buffers):
            tensors[f"{family.body}.{name}" if is_bare and name != HUB_HEAD else name] = tensor
    if tied and HUB_HEAD in tensors:
        # As in `transformers`, a head that differs from the embedding wins over the config.
        tied = _are_equal(tensors[HUB_HEAD], tensors.setdefault(embedding, tensors[HUB_HEAD]))
        if tied:
            del tensors[HUB_HEAD]
    return tensors, tied


def shape_differences(tensors: Mapping[str, FileTensor], wanted: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Any floating-point type will do."""
    types = {name: tensor.dtype for name, tensor in tensors.items()}
    expected = {name: jax.ShapeDtypeStruct(shape, types.get(name, np.float32)) for name, shape in wanted.items()}
    return differences(tensors, expected)


def _split(family: Family, specs: Specs, name: str, weight: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    layer, _, kind = name.rpartition(".")
    for module in modules(family, specs, layer):
        part = weight[..., module.columns]
        yield (
            f"{module.name}.{'bias' if kind == 'bias' else 'weight'}",
            part.T if _is_transposed(family, name) else part,
        )


def _is_transposed(family: Family, name: str) -> bool:
    return name == HEAD or (family.transposes and name.endswith(".kernel"))


def _offset(family: Family, name: str) -> float:
    return family.norm_offset if name.endswith(".scale") else 0.0


def _are_equal(first: FileTensor, second: FileTensor) -> bool:
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    rows = first.shape[0]
    spans = (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
    return first is second or all(np.array_equal(first.read(span), second.read(span)) for span in spans)
