"""The examples in a list of sources, sorted into the corpora that train and those that validate."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from reloom import resources
from reloom.data.download import public_name
from reloom.data.entries import digest, file_digest
from reloom.data.examples import Conversation, Example
from reloom.data.folders import Purpose
from reloom.data.notes import Notes, counted, progress
from reloom.data.options import DataOptions
from reloom.data.readers import DataFile
from reloom.data.readers.files import NotTextError
from reloom.data.sources import Locations, Source, find_sources
from reloom.data.templates import Template
from reloom.data.templates.sandbox import TemplateError
from reloom.errors import UserError

logger = logging.getLogger(__name__)

_SAMPLE_DIGESTS = {  # In a clone, the sample's files are the very ones that users fill with their own text.
    resources.SAMPLE_TRAIN: "dff21a417bca7b8dba41442860c5518a0a0b652ac7ee5b7ae7cf315cb69fe62a",
    resources.SAMPLE_VAL: "77671449b6982b687f5b0e6ff36fd4b7d8e0c8a7b16e30f530ec5bfa4759088b",
}
_LARGEST_SAMPLE = 4 << 20


class Corpus:
    def __init__(self, sources: str | Sequence[str] | list[Source], options: DataOptions) -> None:
        """Takes sources, or the names of those that train."""
        self._options = options
        found = [source for source in sources if isinstance(source, Source)] if isinstance(sources, list) else []
        self._sources = found or find_sources(cast(Sequence[str], sources))
        self.names = [source.name for source in self._sources]
        self._files = [DataFile(source, options, number) for number, source in enumerate(self._sources)]
        self._states = [_state(source) for source in self._sources]

    @functools.cached_property
    def key(self) -> str:
        """Changes with the files' content and the way they are read, but not with where they lie."""
        files = [(file_digest(source.path), source.suffix, source.named, source.is_held) for source in self._sources]
        return digest([files, self._options.reading])

    def read(self, notes: Notes, activity: str | None = None) -> Iterator[Example]:
        """Raises if a file that was named, or the whole corpus, gives no example."""
        any_found, unreadable = False, None
        with progress(activity, sum(size for size, _ in self._states)) as advance:
            for number, source in enumerate(self._sources):
                example = None
                self._require_unchanged(number)
                try:
                    for example in self._files[number].read(notes, advance):
                        yield example
                except NotTextError as error:
                    if source.named:
                        raise
                    notes.choose(number, f"left out, as it is {error.what}")
                    unreadable = unreadable or error
                    continue
                self._require_unchanged(number)
                if example is None:
                    if source.named:
                        raise self._nothing_in(source.name, notes)
                    notes.choose(number, "no examples")
                any_found = any_found or example is not None
        if not any_found:
            others = " and the files with it" if self.names[1:] else ""
            raise unreadable or self._nothing_in(self.names[0] + others, notes)

    def adapt(self, example: Example, template: Template, notes: Notes, encode: Callable[[Example], object]) -> None:
        """Gives `encode` what the template makes of an example. One that it refuses is treated as a bad line is."""
        try:
            if isinstance(example, Conversation) and (feedback := example.feedback):
                encode(example)
                if not feedback.label:
                    return
                example = example._replace(feedback=None)  # A good answer is an ordinary example too, to evaluate on.
            for adapted in template.adapt(example, notes):
                encode(adapted)
        except TemplateError as error:
            assert isinstance(example, Conversation)
            file, line = example.place
            if not self._options.skip_bad_lines:
                raise UserError(
                    f"{self.names[file]}, line {line}: the model's chat template refuses this conversation "
                    f"({error.reason}). Fix it, or give -skip_bad_lines to leave such lines out."
                ) from None
            notes.tally(file, line, "Conversations skipped that the chat template refuses")

    def _require_unchanged(self, number: int) -> None:
        """Otherwise the new content would be cached under the old content's key."""
        if _state(self._sources[number]) != self._states[number]:
            raise UserError(f"{self.names[number]} changed while it was read. Run again when nothing is writing to it.")

    def _nothing_in(self, name: str, notes: Notes) -> UserError:
        left_out = [f"{what}: {count:,}." for what, (*_, count) in notes.tallies.items() if "lines skipped" not in what]
        if left_out and not self._options.skip_bad_lines:
            return UserError(f"There are no examples in {name}. {' '.join(left_out)}")
        remedy = "Run without -skip_bad_lines to see why" if self._options.skip_bad_lines else "Give a file with data"
        return UserError(f"There are no examples in {name}. {remedy}.")


def _state(source: Source) -> tuple[int, int]:
    try:
        status = source.path.stat()
    except FileNotFoundError:
        raise UserError(f"{source.name} vanished while the data was read. Put it back, and run again.") from None
    return status.st_size, status.st_mtime_ns


class Part(NamedTuple):
    """A source of a mixture or, without weights, all of the data."""

    name: str
    weight: float
    corpus: Corpus
    validation: Corpus | None = None  # Its own validation split.


def find_parts(data: DataOptions, locations: Locations) -> tuple[list[Part], list[Part]]:
    """Those of -train, and those of -val. They are found once, so that what was chosen is said once."""
    if (key := repr([data.train, data.val, data.weights, data.reading])) not in locations.parts:
        locations.parts[key] = _parts(data, locations)
    return locations.parts[key]


def _parts(data: DataOptions, locations: Locations) -> tuple[list[Part], list[Part]]:
    train, val = data_sources(data, locations)
    train_names, val_names = ([names] if isinstance(names, str) else list(names or ()) for names in (train, val))
    if data.weights and len(data.weights) != len(train_names):
        raise UserError(
            f"-weights (data.weights) has {counted(len(data.weights), 'number')}, but -train has "
            f"{counted(len(train_names), 'source')}. Give one for each. A folder or a quoted glob is one source."
        )
    is_mixed = len(data.weights or ()) > 1
    held = {name: find_sources(group, "val", locations) for name, group in _groups(val_names, is_mixed).items()}
    purpose: Purpose = "train" if held else "both"
    found = {name: find_sources(group, purpose, locations) for name, group in _groups(train_names, is_mixed).items()}
    if is_mixed:
        _require_apart(found)
    validating = [source for sources in held.values() for source in sources]
    validating += [source for sources in found.values() for source in sources if source.validates]
    parts = []
    for (name, sources), weight in zip(found.items(), data.weights or [1], strict=True):
        own = [source for source in sources if source.validates]
        training = [source for source in sources if not source.validates]
        divided = _divided(training, data)
        if not (own or held):
            own = [source._replace(is_held=True) for source, splits in divided.items() if "validation" in splits]
        apart = {source.path.resolve() for source, splits in divided.items() if splits - {"train"}}
        corpus = Corpus(_without(training, [s for s in validating if s.path.resolve() not in apart]), data)
        parts.append(Part(name, weight, corpus, Corpus(own, data) if own else None))
    weights = [part.weight for part in parts] if len(held) == len(parts) else [1] * len(held)
    return parts, [Part(name, weight, Corpus(held[name], data)) for name, weight in zip(held, weights, strict=True)]


def data_sources(data: DataOptions, locations: Locations) -> tuple[str | Sequence[str], str | Sequence[str] | None]:
    """What trains and what validates, with the default files filled in. None means that a share is held out."""
    if data.train is not None:
        return data.train, data.val
    folder = Path() if (locations.root / resources.SAMPLE_TRAIN).exists() else resources.ROOT
    found = locations.root / folder
    validates = (found / resources.SAMPLE_VAL).exists() and (
        _is_sample(found, resources.SAMPLE_TRAIN) or not _is_sample(found, resources.SAMPLE_VAL)
    )
    return str(folder / resources.SAMPLE_TRAIN), data.val or (str(folder / resources.SAMPLE_VAL) if validates else None)


def _is_sample(folder: Path, name: str) -> bool:
    if not (path := folder / name).is_file() or path.stat().st_size > _LARGEST_SAMPLE:
        return False
    content = path.read_bytes().replace(b"\r\n", b"\n")  # As git may check it out.
    return hashlib.sha256(content).hexdigest() == _SAMPLE_DIGESTS[name]


def _divided(sources: list[Source], data: DataOptions) -> dict[Source, set[str]]:
    """The splits that a key names in each file. The search ends at the first file that has no such key."""
    splits = ((source, DataFile(source, data).splits()) for source in sources)
    return dict(itertools.takewhile(lambda entry: entry[1], splits))


def _groups(names: list[str], is_mixed: bool) -> dict[str, list[str]]:
    """The sources of each part, by a name that may be shown and logged."""
    if not is_mixed:
        return {"": names} if names else {}
    groups: dict[str, list[str]] = {}
    for number, name in enumerate(names, 1):
        shown = public_name(name)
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
