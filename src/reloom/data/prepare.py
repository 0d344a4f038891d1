"""From named sources to a tokenizer and token caches, doing only what the cache does not hold yet."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from reloom import resources
from reloom.data.cache import CacheWriter, TokenCache
from reloom.data.corpus import Corpus
from reloom.data.entries import Entry, cached
from reloom.data.examples import Document, Example
from reloom.data.grouping import placed
from reloom.data.holdout import Holdout, choose_holdout
from reloom.data.notes import Notes, counted
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.overlap import Overlap
from reloom.data.sources import find_tokenizer
from reloom.data.survey import Survey
from reloom.data.symbols import hint_at_symbols
from reloom.data.template import Contents, Template, choose_template, is_settled, plain_template
from reloom.data.templates.sandbox import TemplateError
from reloom.data.tokenizer import MODEL_FILE, SentencePieceTokenizer, Tokenizer
from reloom.data.vocabulary import SAMPLE_CHARACTERS, train_tokenizer
from reloom.errors import UserError

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    tokenizer: Tokenizer
    train: TokenCache
    val: TokenCache

    @property
    def template(self) -> Template:
        return self.train.template


def prepare(
    data: DataOptions,
    options: TokenizerOptions,
    cache_dir: Path,
    tokenizer: Tokenizer | None = None,
    template: Template | None = None,
    by_group: bool = True,
) -> Prepared:
    """Uses `tokenizer` if given, else the one that `options` names, else one learnt from the training part alone.

    `template` is that of the model which goes on training. It is kept, unless that model has only ever seen text.
    `by_group` is as in `choose_holdout`.
    """
    train_sources, val_sources = data_sources(data)
    is_own_tokenizer = tokenizer is None and template is None
    if tokenizer is None and options.model:
        tokenizer = find_tokenizer(options.model, options.symbols)
    tokenizer = tokenizer or (template.tokenizer if template else None)
    val_corpus = Corpus(val_sources, data) if val_sources else None
    corpus = Corpus(train_sources, data, apart_from=val_corpus)
    kept = template.with_system(data.system) if template and is_settled(template) else None
    share = None if val_corpus else data.holdout
    sample_characters = 0 if tokenizer else SAMPLE_CHARACTERS[options.kind]
    split = None if share is None else [share, by_group]
    compared = val_corpus if val_corpus and not {*corpus.names} & {*val_corpus.names} else None  # Else Corpus warns.

    def read(notes: Notes, activity: str) -> Iterator[Example]:
        # Format version 1 made a pair of each answer first, and held the pairs out one by one.
        examples = corpus.read(notes, activity)
        return _adapted(examples, kept, notes) if kept and not (by_group or kept.has_roles) else examples

    @functools.cache
    def overlap() -> Overlap:
        return Overlap(compared.read(Notes()) if compared else ())

    @functools.cache
    def survey() -> Survey:
        examples = read(Notes(), "Reading")
        return Survey(overlap().watch(examples) if compared else examples, sample_characters, options.seed)

    def holdout() -> Holdout:
        return Holdout() if share is None else choose_holdout(survey(), share, by_group)

    def compare(_: Path) -> dict[str, Any]:
        survey()
        return {"warning": overlap().warning()}

    def learn(folder: Path) -> dict[str, Any]:
        examples = [example for validates, example in holdout().split(survey().sample) if not validates]
        texts = [text for example in examples for text in example.texts if text]
        (folder / MODEL_FILE).write_bytes(train_tokenizer(texts, options).files()[MODEL_FILE])
        return {}

    if tokenizer is None:
        learnt = cached(Path(cache_dir), "tokenizer", [corpus.key, split, dataclasses.asdict(options)], learn)
        tokenizer = SentencePieceTokenizer((learnt.folder / MODEL_FILE).read_bytes(), options.symbols)
        if tokenizer.vocab_size < options.vocab_size:
            logger.info(
                f"Lowered the vocabulary from {options.vocab_size:,} to {tokenizer.vocab_size:,}: "
                "the training text has no more pieces to learn."
            )
    if kept is None:
        found = cached(Path(cache_dir), "contents", corpus.key, lambda _: survey().contents._asdict())
        template = choose_template(tokenizer, template, Contents(**found.facts), data.system)
    else:
        template = kept
    # Validation goes first: it is the smaller, and a fault in it should not wait for the rest.
    val = TokenCache(_encode(val_corpus, template, cache_dir), "main", template) if val_corpus else None
    entry = _encode(corpus, template, cache_dir, read, split, holdout)
    train = TokenCache(entry, "main", template)
    if val is None:
        val = TokenCache(entry, "held", template) if "held" in entry.facts else train
    elif val.kind != train.kind:
        logger.warning(
            f"the training data is {train.kind} but the validation data is {val.kind}. Check both, or give -format."
        )
    found_twice = compared and cached(Path(cache_dir), "overlap", [corpus.key, compared.key], compare).facts["warning"]
    if found_twice:
        logger.warning(found_twice)
    _warn_of_changes(tokenizer, train)
    if is_own_tokenizer:
        hint_at_symbols(tokenizer, train)
    return Prepared(tokenizer, train, val)


def encode_sources(
    sources: str | Sequence[str],
    data: DataOptions,
    tokenizer: Tokenizer,
    cache_dir: Path,
    template: Template | None = None,
) -> TokenCache:
    template = (template or plain_template("pairs", tokenizer)).with_system(data.system)
    cache = TokenCache(_encode(Corpus(sources, data), template, cache_dir), "main", template)
    _warn_of_changes(tokenizer, cache)
    return cache


def data_sources(data: DataOptions) -> tuple[str | Sequence[str], str | Sequence[str] | None]:
    """What trains and what validates, with the sample filled in. None means that a share is held out."""
    if data.train is not None:
        return data.train, data.val
    root = Path() if Path(resources.SAMPLE_TRAIN).exists() else resources.ROOT
    val = root / resources.SAMPLE_VAL
    return str(root / resources.SAMPLE_TRAIN), data.val or (str(val) if val.exists() else None)


def _adapted(examples: Iterable[Example], template: Template, notes: Notes) -> Iterator[Example]:
    for example in examples:
        yield from template.adapt(example, notes)


def _encode(
    corpus: Corpus,
    template: Template,
    cache_dir: Path,
    read: Callable[[Notes, str], Iterator[Example]] | None = None,
    split: object = None,
    find_holdout: Callable[[], Holdout] = Holdout,
) -> Entry:
    def build(folder: Path) -> dict[str, Any]:
        holdout, notes = find_holdout(), Notes()
        examples = (read or corpus.read)(notes, "Encoding")
        with contextlib.ExitStack() as stack:
            names = ("main", "held") if holdout else ("main",)
            writers = [stack.enter_context(CacheWriter(folder, name, template)) for name in names]
            for validates, whole in holdout.split(placed(examples)) if holdout else zip(repeat(False), examples):
                try:
                    for example in template.adapt(whole, notes):
                        writers[validates].add(example)
                except TemplateError as error:
                    assert not isinstance(whole, Document)
                    corpus.reject(notes, whole.place, error)
        facts = {name: writer.facts for name, writer in zip(names, writers, strict=True) if writer.n_examples}
        if "main" not in facts:
            raise UserError(
                f"the chat template refuses all of {corpus.names[0]}. Run without -skip_bad_lines to see why."
            )
        return {**facts, "holdout": holdout.note, "notes": dataclasses.asdict(notes)}

    framing = template.with_kind("pairs").with_history(None).to_json()  # Those follow from the data, and change no id.
    entry = cached(Path(cache_dir), "tokens", [corpus.key, split, template.tokenizer.fingerprint, framing], build)
    for line in Notes(**entry.facts["notes"]).lines(corpus.names):
        logger.info(line)
    if entry.facts["holdout"]:
        logger.info(entry.facts["holdout"])
    cache = TokenCache(entry, "main", template)
    if cache.n_answers and (documents := cache.n_plain - cache.n_pairs):
        counts = {"conversation": cache.n_conversations, "pair": cache.n_pairs, "document": documents}
        logger.info(
            f"The data mixes {' and '.join(counted(count, noun) for noun, count in counts.items() if count)}. "
            "Each trains in its own framing, and the model will be prompted as for pairs."
        )
    return entry


def _warn_of_changes(tokenizer: Tokenizer, cache: TokenCache) -> None:
    if tokenizer.changes and isinstance(tokenizer, SentencePieceTokenizer):  # Any other came with its model.
        unknown = f" {cache.n_unknown:,} of {counted(cache.n_tokens, 'token')} are unknown." if cache.n_unknown else ""
        logger.warning(
            f"this tokenizer changes text: it {'; it '.join(tokenizer.changes)}.{unknown} The model learns and is "
            "scored on the changed text. A new run without -tokenizer learns a lossless one."
        )
