"""The examples in a list of sources."""

import functools
from collections.abc import Iterator, Sequence
from typing import cast

from reloom.data.entries import digest, file_digest
from reloom.data.examples import Example
from reloom.data.notes import Notes
from reloom.data.options import DataOptions
from reloom.data.progress import progress
from reloom.data.readers.containers import read_source
from reloom.data.readers.decoding import NotTextError
from reloom.data.sources import Source, find_sources
from reloom.data.templates.sandbox import TemplateError
from reloom.errors import UserError


class Corpus:
    def __init__(self, sources: str | Sequence[str] | list[Source], options: DataOptions) -> None:
        """Takes sources, or the names of those that train."""
        self._options = options
        found = [source for source in sources if isinstance(source, Source)] if isinstance(sources, list) else []
        self._sources = found or find_sources(cast(Sequence[str], sources))
        self.names = [source.name for source in self._sources]
        self._states = [_state(source) for source in self._sources]

    @functools.cached_property
    def key(self) -> str:
        """Changes with the files' content and the way they are read, but not with where they lie."""
        files = [(file_digest(source.path), source.suffix, source.named) for source in self._sources]
        return digest([files, self._options.reading])

    def read(self, notes: Notes, activity: str | None = None) -> Iterator[Example]:
        """Raises if a file that was named, or the whole corpus, gives no example."""
        any_found, unreadable = False, None
        with progress(activity, sum(size for size, _ in self._states)) as advance:
            for number, source in enumerate(self._sources):
                example = None
                self._require_unchanged(number)
                try:
                    for example in read_source(source, self._options, notes, number, advance):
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

    def reject(self, notes: Notes, place: tuple[int, int], error: TemplateError) -> None:
        """Treats an example that a chat template refuses as a reader treats a bad line."""
        if not self._options.skip_bad_lines:
            raise UserError(
                f"{self.names[place[0]]}, line {place[1]}: the model's chat template refuses this conversation "
                f"({error.reason}). Fix it, or give -skip_bad_lines to leave such lines out."
            ) from None
        notes.tally(*place, "Conversations skipped that the chat template refuses")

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
