"""From named sources to a tokenizer and token caches, doing only what the cache does not hold yet."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reloom import resources
from reloom.data.cache import CacheWriter, TokenCache
from reloom.data.corpus import Corpus
from reloom.data.entries import Entry, cached
from reloom.data.framing import turn_break
from reloom.data.holdout import Holdout, Survey, choose_holdout, placed
from reloom.data.notes import Notes, counted
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.sources import find_tokenizer
from reloom.data.template import Template, plain_template
from reloom.data.tokenizer import MODEL_FILE, SentencePieceTokenizer, Tokenizer
from reloom.data.vocabulary import SAMPLE_CHARACTERS, train_tokenizer

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    tokenizer: Tokenizer
    train: TokenCache
    val: TokenCache

    @property
    def template(self) -> Template:
        return plain_template(self.train.kind, self.tokenizer)


def prepare(
    data: DataOptions,
    options: TokenizerOptions,
    cache_dir: Path,
    tokenizer: Tokenizer | None = None,
    template: Template | None = None,
) -> Prepared:
    """Uses `tokenizer` if given, else the one that `options` names, else one learnt from the training part alone."""
    train_sources, val_sources = data_sources(data)
    if tokenizer is None and options.model:
        tokenizer = find_tokenizer(options.model, options.symbols)
    separator = turn_break(tokenizer.symbols if tokenizer else options.symbols)
    val_corpus = Corpus(val_sources, data, separator) if val_sources else None
    corpus = Corpus(train_sources, data, separator, apart_from=val_corpus)
    share = None if val_corpus else data.holdout
    sample_characters = 0 if tokenizer else SAMPLE_CHARACTERS[options.kind]
    survey = functools.cache(lambda: Survey(corpus.read(Notes(), "Reading"), sample_characters, options.seed))

    def holdout() -> Holdout:
        return Holdout() if share is None else choose_holdout(survey(), share)

    def learn(folder: Path) -> dict[str, Any]:
        examples = [example for validates, example in holdout().split(survey().sample) if not validates]
        texts = [text for example in examples for text in (example.context, example.text) if text]
        (folder / MODEL_FILE).write_bytes(train_tokenizer(texts, options).files()[MODEL_FILE])
        return {}

    if tokenizer is None:
        learnt = cached(Path(cache_dir), "tokenizer", [corpus.key, share, dataclasses.asdict(options)], learn)
        tokenizer = SentencePieceTokenizer((learnt.folder / MODEL_FILE).read_bytes(), options.symbols)
        if tokenizer.vocab_size < options.vocab_size:
            logger.info(
                f"Lowered the vocabulary from {options.vocab_size:,} to {tokenizer.vocab_size:,}: "
                "the training text has no more pieces to learn."
            )
    # Validation goes first: it is the smaller, and a fault in it should not wait for the rest.
    val = TokenCache(_encode(val_corpus, tokenizer, cache_dir), "main") if val_corpus else None
    entry = _encode(corpus, tokenizer, cache_dir, share, holdout)
    train = TokenCache(entry, "main")
    if val is None:
        val = TokenCache(entry, "held") if "held" in entry.facts else train
    elif val.kind != train.kind:
        logger.warning(
            f"the training data is {train.kind} but the validation data is {val.kind}. Check both, or give -format."
        )
    _warn_of_changes(tokenizer, train)
    return Prepared(tokenizer, train, val)


def encode_sources(
    sources: str | Sequence[str],
    data: DataOptions,
    tokenizer: Tokenizer,
    cache_dir: Path,
    template: Template | None = None,
) -> TokenCache:
    corpus = Corpus(sources, data, turn_break(tokenizer.symbols))
    cache = TokenCache(_encode(corpus, tokenizer, cache_dir), "main")
    _warn_of_changes(tokenizer, cache)
    return cache


def data_sources(data: DataOptions) -> tuple[str | Sequence[str], str | Sequence[str] | None]:
    """What trains and what validates, with the sample filled in. None means that a share is held out."""
    if data.train is not None:
        return data.train, data.val
    root = Path() if Path(resources.SAMPLE_TRAIN).exists() else resources.ROOT
    val = root / resources.SAMPLE_VAL
    return str(root / resources.SAMPLE_TRAIN), data.val or (str(val) if val.exists() else None)


def _encode(
    corpus: Corpus,
    tokenizer: Tokenizer,
    cache_dir: Path,
    share: float | None = None,
    find_holdout: Callable[[], Holdout] = Holdout,
) -> Entry:
    def build(folder: Path) -> dict[str, Any]:
        holdout, notes = find_holdout(), Notes()
        facts: dict[str, Any] = {"holdout": holdout.note}
        with CacheWriter(folder, "main", tokenizer) as main:
            if holdout:
                with CacheWriter(folder, "held", tokenizer) as held:
                    for validates, example in holdout.split(placed(corpus.read(notes, "Encoding"))):
                        (held if validates else main).add(example)
                facts["held"] = held.facts
            else:
                for example in corpus.read(notes, "Encoding"):
                    main.add(example)
        return {**facts, "main": main.facts, "notes": dataclasses.asdict(notes)}

    entry = cached(Path(cache_dir), "tokens", [corpus.key, share, tokenizer.fingerprint], build)
    for line in Notes(**entry.facts["notes"]).lines(corpus.names):
        logger.info(line)
    if entry.facts["holdout"]:
        logger.info(entry.facts["holdout"])
    cache = TokenCache(entry, "main")
    if 0 < cache.n_pairs < len(cache):
        logger.info(
            f"The data mixes {counted(cache.n_pairs, 'pair')} and {counted(len(cache) - cache.n_pairs, 'document')}. "
            "Each trains in its own framing, and the model will be prompted as for pairs."
        )
    return entry


def _warn_of_changes(tokenizer: Tokenizer, cache: TokenCache) -> None:
    if tokenizer.changes:
        unknown = f" {cache.n_unknown:,} of {counted(cache.n_tokens, 'token')} are unknown." if cache.n_unknown else ""
        logger.warning(
            f"this tokenizer changes text: it {'; it '.join(tokenizer.changes)}.{unknown} The model learns and is "
            "scored on the changed text. A new run without -tokenizer learns a lossless one."
        )
