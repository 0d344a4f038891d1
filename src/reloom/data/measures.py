"""What is worth knowing of some data before training on it: copies, overlap with validation, and tokens."""

import array
import collections
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reloom.data.cache import CacheWriter, TokenCache
from reloom.data.corpus import Corpus
from reloom.data.entries import cached
from reloom.data.examples import Example, continues
from reloom.data.holdout import Overlap, normalised
from reloom.data.notes import Notes, counted
from reloom.data.sequences import Sequences
from reloom.data.templates import Template

_PERCENTILES = {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}


class SequenceFormat(NamedTuple):
    template: Template
    max_length: int
    has_encoder: bool = False


class Measures(NamedTuple):
    figures: dict[str, Any]
    lines: list[str]  # The same, for people.


def measure(
    examples: Iterable[Example], corpus: Corpus, val: Corpus | None, model: SequenceFormat | None, notes: Notes
) -> Measures:
    """In one pass over the examples of `corpus`, keeping 8 bytes for each. `notes` gets what the model leaves out."""
    measures, digests = Measures({}, []), array.array("Q")
    examples = _hashed(examples, digests)
    if overlap := val and Overlap(val.read(Notes())):
        examples = overlap.watch(examples)
    if model:
        with tempfile.TemporaryDirectory(prefix="reloom-") as scratch:
            _measure_tokens(_encoded(examples, corpus, model.template, Path(scratch), notes), model, measures)
    else:
        collections.deque(examples, 0)
    copies = measures.figures["duplicates"] = len(digests) - len(np.unique(digests))
    measures.lines.append(
        f"Duplicates: {copies:,} of {counted(len(digests), 'example')} ({copies / len(digests):.1%}) "
        "repeat an earlier one."
        if copies
        else "Duplicates: none."
    )
    if val and overlap:
        measures.figures["overlap"] = counts = overlap.counts()
        found = [f"{shared:,} of {total:,} {what}" for what, (shared, total) in counts.items() if total]
        others = f" and {counted(len(val.names) - 1, 'more file')}" * (len(val.names) > 1)
        measures.lines.append(f"Overlap: this data holds {' and '.join(found) or 'nothing'} of {val.names[0]}{others}.")
    return measures


def _hashed(examples: Iterable[Example], digests: "array.array[int]") -> Iterator[Example]:
    for example in examples:
        before = digests.pop().to_bytes(8) if continues(example) else b""
        digests.append(int.from_bytes(hashlib.blake2b(before + normalised(example.texts), digest_size=8).digest()))
        yield example


def _encoded(examples: Iterable[Example], corpus: Corpus, template: Template, folder: Path, notes: Notes) -> TokenCache:
    def build(draft: Path) -> dict[str, Any]:
        with CacheWriter(draft, "main", template) as writer:
            for whole in examples:
                corpus.adapt(whole, template, notes, writer.add)
        return {"main": writer.facts}

    return TokenCache(cached(folder, "tokens", None, build), "main", template)


def _measure_tokens(cache: TokenCache, model: SequenceFormat, measures: Measures) -> None:
    """An example's length counts its template's tokens too."""
    if not len(cache):
        return
    tokenizer, length = model.template.tokenizer, model.max_length
    context, response, is_pair = cache.shapes(np.arange(cache.n_bare))
    framing = np.where(is_pair, *(cache.template.wrap([], is_answered).framing for is_answered in (True, False))) + 1
    framed = np.zeros((cache.n_framed, 2), np.int64)
    for index in range(cache.n_framed):
        ids, is_scored = cache.framed(index)[1]
        framed[index] = len(ids), is_scored.sum()
    sizes, scored = np.r_[context + response + framing, framed[:, 0]], int((response + 1).sum() + framed[:, 1].sum())
    spread = {name: int(np.percentile(sizes, rank, method="inverted_cdf")) for name, rank in _PERCENTILES.items()}
    total, too_long = int(sizes.sum()), int((sizes > length + 1).sum())  # The last token is a target only.
    sequences = Sequences(cache, tokenizer, length, text_as_pairs=model.has_encoder)
    cuts = {name: count for name, count in sequences.counts.items() if name.startswith(("cut_", "split_"))}
    measures.figures["tokens"] = {"total": total, "scored": scored, **spread, "max_length": length}
    measures.figures["tokens"] |= {"too_long": too_long, **cuts}
    measures.lines.extend(
        [
            f"Tokens: {total:,} in {counted(len(sizes), 'example')}, of which {scored / total:.1%} are scored.",
            "Lengths: shortest {shortest:,}, median {median:,}, 90% up to {p90:,}, 99% up to {p99:,}, "
            "longest {longest:,}.".format(**spread),
            f"Longer than -max_length {length}: {counted(too_long, 'example')} ({too_long / len(sizes):.1%})."
            + " Training would:" * bool(sequences.notes),
            *(f"  {note}" for note in sequences.notes),
        ]
    )
