"""Sorts a run's sources into the corpora that train and those that validate."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reloom import resources
from reloom.data.corpus import Corpus
from reloom.data.download import is_url, public_name
from reloom.data.notes import counted
from reloom.data.options import DataOptions
from reloom.data.sources import Pins, Source, find_sources
from reloom.data.splits import Purpose
from reloom.errors import UserError

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    """A source of a mixture or, without weights, all of the data."""

    name: str
    weight: float
    corpus: Corpus
    validation: Corpus | None = None  # Its own validation split.


def find_parts(data: DataOptions, pins: Pins) -> tuple[list[Part], list[Part]]:
    """Those of -train, and those of -val."""
    train, val = data_sources(data)
    train_names, val_names = ([names] if isinstance(names, str) else list(names or ()) for names in (train, val))
    if data.weights and len(data.weights) != len(train_names):
        raise UserError(
            f"-weights (data.weights) has {counted(len(data.weights), 'number')}, but -train has "
            f"{counted(len(train_names), 'source')}. Give one for each. A folder or a quoted glob is one source."
        )
    is_mixed = len(data.weights or ()) > 1
    held = {name: find_sources(group, "val", pins) for name, group in _groups(val_names, is_mixed).items()}
    purpose: Purpose = "train" if held else "both"
    found = {name: find_sources(group, purpose, pins) for name, group in _groups(train_names, is_mixed).items()}
    if is_mixed:
        _require_apart(found)
    validating = [source for sources in held.values() for source in sources]
    validating += [source for sources in found.values() for source in sources if source.validates]
    parts = []
    for (name, sources), weight in zip(found.items(), data.weights or [1], strict=True):
        own = [source for source in sources if source.validates]
        corpus = Corpus(_without([source for source in sources if not source.validates], validating), data)
        parts.append(Part(name, weight, corpus, Corpus(own, data) if own else None))
    weights = [part.weight for part in parts] if len(held) == len(parts) else [1] * len(held)
    return parts, [Part(name, weight, Corpus(held[name], data)) for name, weight in zip(held, weights, strict=True)]


def data_sources(data: DataOptions) -> tuple[str | Sequence[str], str | Sequence[str] | None]:
    """What trains and what validates, with the sample filled in. None means that a share is held out."""
    if data.train is not None:
        return data.train, data.val
    root = Path() if Path(resources.SAMPLE_TRAIN).exists() else resources.ROOT
    val = root / resources.SAMPLE_VAL
    return str(root / resources.SAMPLE_TRAIN), data.val or (str(val) if val.exists() else None)


def _groups(names: list[str], is_mixed: bool) -> dict[str, list[str]]:
    """The sources of each part, by a name that may be shown and logged."""
    if not is_mixed:
        return {"": names} if names else {}
    groups: dict[str, list[str]] = {}
    for number, name in enumerate(names, 1):
        shown = public_name(name) if is_url(name) else name
        groups[f"{shown} ({number})" if shown in groups else shown] = [name]
    return groups


def _require_apart(found: dict[str, list[Source]]) -> None:
    """Otherwise one source would train on what the other holds out."""
    owners: dict[Path, str] = {}
    for name, sources in found.items():
        for source in sources:
            if not source.validates and (owner := owners.setdefault(source.path.resolve(), name)) != name:
                raise UserError(
                    f"{source.name} is in two sources of the mixture, {owner} and {name}. Leave it out of one."
                )


def _without(sources: list[Source], validation: list[Source]) -> list[Source]:
    """A folder or a glob must not bring validation data into training."""
    held = {source.path.resolve() for source in validation}
    kept = [source for source in sources if source.named or source.path.resolve() not in held] or sources
    for source in sources if len(kept) < len(sources) else []:
        if not source.named and source.path.resolve() in held:
            logger.info(f"Left {source.name} out of training, since it is validation data.")
    if both := [source.name for source in kept if source.path.resolve() in held]:
        logger.warning(f"{both[0]} is both training and validation data, so validation will look too good.")
    return kept
