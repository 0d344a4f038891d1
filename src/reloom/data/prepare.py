"""From named sources to a tokenizer and token caches, doing only what the cache does not hold yet."""

import contextlib
import dataclasses
import functools
import gc
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from reloom.data.cache import CacheWriter, TokenCache
from reloom.data.corpus import Corpus, Part, find_parts
from reloom.data.entries import Entry, cached
from reloom.data.examples import Example
from reloom.data.holdout import CorpusStats, Holdout, Overlap, choose_holdout
from reloom.data.labels import AnswerCounts, choices_of, count_answers
from reloom.data.mixture import Data, mixed
from reloom.data.notes import Notes, counted
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.sources import Locations, find_sources, find_tokenizer
from reloom.data.templates import Contents, Template, choose_template, is_settled, plain_template
from reloom.data.tokenizer import MODEL_FILE, SAMPLE_CHARACTERS, SentencePieceTokenizer, Tokenizer, train_tokenizer
from reloom.errors import UserError

logger = logging.getLogger(__name__)

_HINT = (
    "The data is full of /n or /b. To learn each as one token, and write /n as a line break, start a new run with "
    "-gin \"tokenizer.symbols = {'/n': '\\n', '/b': '/b'}\""
)
_SYMBOL = re.compile(r"/[nb](?![a-z])")  # Not /bin, and/not or /news.
_SAMPLE_CHARACTERS = 20_000
_FEWEST, _WIDEST_SPACING = 5, 500


class Prepared(NamedTuple):
    tokenizer: Tokenizer
    train: Data
    val: Data

    @property
    def template(self) -> Template:
        return self.train.template


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Examples hold no cycles, yet at its usual pace the collector takes a quarter of the reading thread's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_seldom_collecting()
def prepare(
    data: DataOptions,
    options: TokenizerOptions,
    cache_dir: Path,
    tokenizer: Tokenizer | None = None,
    template: Template | None = None,
    *,
    locations: Locations | None = None,
) -> Prepared:
    """Uses `tokenizer` if given, else the one that `options` names, else one learnt from the training part alone.

    `template` is that of the model which goes on training. It is kept, unless that model has only ever seen text.
    """
    is_own_tokenizer, cache_dir = tokenizer is None and template is None, Path(cache_dir)
    locations = locations or Locations()
    if tokenizer is None and options.model:
        tokenizer = find_tokenizer(options.model, options.symbols, locations)
    tokenizer = tokenizer or (template.tokenizer if template else None)
    parts, val_parts = find_parts(data, locations)
    kept = template.with_system(data.system) if template and is_settled(template) else None
    trained = {name for part in parts for name in part.corpus.names}
    validating = [part.corpus for part in val_parts] + [part.validation for part in parts if part.validation]
    compared = [corpus for corpus in validating if not trained & {*corpus.names}]  # Of the others it has warned.

    @functools.cache
    def overlap() -> Overlap:
        return Overlap(example for corpus in compared for example in corpus.read(Notes()))

    def training_part(part: Part) -> _TrainingPart:
        sample = 0 if tokenizer else SAMPLE_CHARACTERS[options.kind] * part.weight / sum(p.weight for p in parts)

        def stats(examples: Iterable[Example]) -> CorpusStats:
            return CorpusStats(overlap().watch(examples) if compared else examples, math.ceil(sample), options.seed)

        return _TrainingPart(part, stats, None if val_parts or part.validation else data.holdout)

    def compare(_: Path) -> dict[str, Any]:
        for source in training:
            source.stats()
        return {"warning": overlap().warning(bool(val_parts))}

    training = list(map(training_part, parts))
    choices = template.choices if template else ()
    if not data.feedback:  # Preferences and rewards judge answers that may be free.
        choices = choices_of([_answer_counts(part.corpus, cache_dir) for part in parts], choices)
    tokenizer = tokenizer or _learnt_tokenizer(training, options, choices, cache_dir)
    converses = template is not None and template.converses
    template = kept or choose_template(tokenizer, template, _contents(training, cache_dir), data.system)
    template = template.with_choices(choices).with_history(None if converses else 0)  # The data may lift this limit.
    # Validation goes first: it is the smaller, and a fault in it should not wait for the rest.
    given = {part.name: part.corpus for part in val_parts} or {p.name: p.validation for p in parts if p.validation}
    held = {name: TokenCache(_encode(corpus, template, cache_dir), "main", template) for name, corpus in given.items()}
    caches = {}
    for source in training:
        entry = _encode(source.part.corpus, template, cache_dir, source)
        trained_on = dataclasses.replace(template, columns=_context_columns(data, entry))
        caches[source.part.name] = cache = TokenCache(entry, "main", trained_on)
        if source.share is not None:
            held[source.part.name] = TokenCache(entry, "held", template) if "held" in entry.facts else cache
    train = mixed(caches, [part.weight for part in parts])
    scored = val_parts or parts
    val = mixed({part.name: held[part.name] for part in scored}, [part.weight for part in scored])
    if given and val.kind != train.kind:
        logger.warning(
            f"the training data is {train.kind} but the validation data is {val.kind}. Check both, or give -format."
        )
    keys = [[part.corpus.key for part in parts], [corpus.key for corpus in compared], bool(val_parts)]
    if compared and (found_twice := cached(cache_dir, "overlap", keys, compare).facts["warning"]):
        logger.warning(found_twice)
    _warn_of_changes(tokenizer, train)
    if is_own_tokenizer:
        for cache in caches.values():
            _hint_at_symbols(tokenizer, cache)
    return Prepared(tokenizer, train, val)


@_seldom_collecting()
def encode_sources(
    sources: str | Sequence[str],
    data: DataOptions,
    tokenizer: Tokenizer,
    cache_dir: Path,
    template: Template | None = None,
    locations: Locations | None = None,
) -> TokenCache:
    """For scoring, so a data set of splits gives its validation split."""
    template = (template or plain_template("pairs", tokenizer)).with_system(data.system)
    corpus = Corpus(find_sources(sources, "val", locations), data)
    cache = TokenCache(_encode(corpus, template, cache_dir), "main", template)
    _warn_of_changes(tokenizer, cache)
    return cache


@dataclasses.dataclass
class _TrainingPart:
    """The passes over one part of the training data. Each is made only if a cache entry needs it."""

    part: Part
    take_stats: Callable[[Iterable[Example]], CorpusStats]
    share: float | None  # To hold out. None if it has other data to validate on.
    _stats: CorpusStats | None = None

    def stats(self) -> CorpusStats:
        self._stats = self._stats or self.take_stats(self.part.corpus.read(Notes(), "Reading"))
        return self._stats

    def holdout(self) -> Holdout:
        return Holdout() if self.share is None else choose_holdout(self.stats(), self.share)


def _answer_counts(corpus: Corpus, cache_dir: Path) -> AnswerCounts:
    found = cached(cache_dir, "answers", corpus.key, lambda _: count_answers(corpus.read(Notes(), "Reading"))._asdict())
    return AnswerCounts(**found.facts)


def _context_columns(data: DataOptions, entry: Entry) -> str | None:
    """Several that a schema joins are not noted, since it will find them again."""
    if len(named := data.listed("columns")) == 2:
        return named[0]
    keys = [key for key, uses in entry.facts["notes"]["keys"].items() if "context" in uses]
    return keys[0] if len(keys) == 1 and not re.fullmatch(r"column \d+", keys[0]) else None


def _learnt_tokenizer(
    training: list[_TrainingPart], options: TokenizerOptions, choices: Sequence[str], cache_dir: Path
) -> Tokenizer:
    def learn(folder: Path) -> dict[str, Any]:
        sample = (item for source in training for item in source.holdout().split(source.stats().sample))
        texts = [text for validates, example in sample if not validates for text in example.texts if text]
        (folder / MODEL_FILE).write_bytes(train_tokenizer(texts, options).files()[MODEL_FILE])
        return {}

    total = sum(source.part.weight for source in training)
    sources = [[source.part.corpus.key, source.share, source.part.weight / total] for source in training]
    learnt = cached(cache_dir, "tokenizer", [sources, dataclasses.asdict(options)], learn)
    labels = {f"<label{number}>": label for number, label in enumerate(choices) if options.label_pieces}
    tokenizer = SentencePieceTokenizer((learnt.folder / MODEL_FILE).read_bytes(), (options.symbols or {}) | labels)
    if tokenizer.vocab_size < options.vocab_size:
        logger.info(
            f"Lowered the vocabulary from {options.vocab_size:,} to {tokenizer.vocab_size:,}: "
            "the training text has no more pieces to learn."
        )
    return tokenizer


def _contents(training: list[_TrainingPart], cache_dir: Path) -> Contents:
    def of(source: _TrainingPart) -> Contents:
        found = cached(cache_dir, "contents", source.part.corpus.key, lambda _: source.stats().contents._asdict())
        return Contents(**found.facts)

    return Contents(*map(any, zip(*map(of, training), strict=True)))


def _encode(corpus: Corpus, template: Template, cache_dir: Path, source: _TrainingPart | None = None) -> Entry:
    def build(folder: Path) -> dict[str, Any]:
        holdout, notes = source.holdout() if source else Holdout(), Notes()
        examples = corpus.read(notes, "Encoding")
        with contextlib.ExitStack() as stack:
            names = ("main", "held") if holdout else ("main",)
            writers = [stack.enter_context(CacheWriter(folder, name, template)) for name in names]
            adds = [writer.add for writer in writers]
            divided = holdout.divide(examples, source.stats()) if source and holdout else zip(repeat(False), examples)
            for validates, whole in divided:
                corpus.adapt(whole, template, notes, adds[validates])
        facts = {name: writer.facts for name, writer in zip(names, writers, strict=True) if writer.n_examples}
        if "main" not in facts:
            raise UserError(
                f"the chat template refuses all of {corpus.names[0]}. Run without -skip_bad_lines to see why."
            )
        return {**facts, "holdout": holdout.note, "notes": dataclasses.asdict(notes)}

    # These follow from the data, and change no id.
    unlabelled = dataclasses.replace(template.with_choices(()), sampling={}, columns=None)
    framing = dataclasses.replace(unlabelled, kind="pairs", history=None, knows_tools=False).to_json()
    share = source and source.share
    entry = cached(Path(cache_dir), "tokens", [corpus.key, share, template.tokenizer.fingerprint, framing], build)
    for line in Notes(**entry.facts["notes"]).lines(corpus.names):
        logger.info(line)
    if entry.facts["holdout"]:
        logger.info((f"{source.part.name}: " if source and source.part.name else "") + entry.facts["holdout"])
    cache = TokenCache(entry, "main", template)
    if cache.n_answers and cache.n_documents:
        counts = {"conversation": cache.n_framed, "pair": cache.n_pairs, "document": cache.n_documents}
        logger.info(
            f"The data mixes {' and '.join(counted(count, noun) for noun, count in counts.items() if count)}. "
            "Each trains in its own framing, and the model will be prompted as for pairs."
        )
    return entry


def _warn_of_changes(tokenizer: Tokenizer, cache: Data) -> None:
    if tokenizer.changes and isinstance(tokenizer, SentencePieceTokenizer):  # Any other came with its model.
        unknown = f" {cache.n_unknown:,} of {counted(cache.n_tokens, 'token')} are unknown." if cache.n_unknown else ""
        logger.warning(
            f"this tokenizer changes text: it {'; it '.join(tokenizer.changes)}.{unknown} The model learns and is "
            "scored on the changed text. A new run without -tokenizer learns a lossless one."
        )


def _hint_at_symbols(tokenizer: Tokenizer, cache: TokenCache) -> None:
    if not tokenizer.symbols and _is_full_of_symbols(_texts(tokenizer, cache)):
        logger.info(_HINT)


def _texts(tokenizer: Tokenizer, cache: TokenCache) -> Iterator[str]:
    for index in range(cache.n_bare):
        yield from (tokenizer.decode(ids[:_SAMPLE_CHARACTERS].tolist()) for ids in cache.bare(index)[:2])
    for index in range(cache.n_framed):
        yield from (message.content for message in cache.framed(index)[0])


def _is_full_of_symbols(texts: Iterable[str]) -> bool:
    count = size = 0
    for text in texts:
        part = text[:_SAMPLE_CHARACTERS]
        count, size = count + len(_SYMBOL.findall(part)), size + len(part) + 1
        if size >= _SAMPLE_CHARACTERS:
            break
    return count >= max(_FEWEST, size / _WIDEST_SPACING)
