"""A tokenizer, in the terms of the two that llama.cpp shares with Reloom: scored pieces, and byte-level BPE."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from reloom.data.tokenizer import JSON_FILE, SPACE_MARK, SentencePieceTokenizer, Tokenizer
from reloom.data.tokenizer_json import JsonTokenizer
from reloom.export.hub_tokenizer import piece_spelling
from reloom.export.prompting import completed_model

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LINES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's names for ways to split text before merging: the patterns, and whether a whole word skips the merges.
_SPLITS = {
    "gpt-2": ([_WORDS], False),
    "smollm": ([r"\p{N}", _WORDS], False),
    "qwen2": ([_LINES % r"\p{N}"], False),
    "llama-bpe": ([_LINES % r"\p{N}{1,3}"], True),
    "dbrx": ([_LINES % r"\p{N}{1,3}"], False),
}
_PROBE = "It's I'LL camelCase,  (a/b) 1234567 x1\t\ty ...\n\n  z\r\n/ne\u0301e 한글 漢字かな हिन्दी ٣٤ 🙂!\n"
_NEVER_MERGED = -1e9


class NoVocabularyError(Exception):
    """Its message finishes the sentence 'this model ...'."""


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: Sequence[int]
    keys: Mapping[str, Any]  # The others under `tokenizer.ggml`.


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    vocabulary = _from_json(tokenizer) if isinstance(tokenizer, JsonTokenizer) else _from_sentencepiece(tokenizer)
    if len(set(vocabulary.tokens)) < len(vocabulary.tokens):
        raise NoVocabularyError("has a tokenizer in which two ids stand for the same text")
    return vocabulary


def _from_sentencepiece(tokenizer: Tokenizer) -> Vocabulary:
    assert isinstance(tokenizer, SentencePieceTokenizer)
    proto = completed_model(tokenizer)
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        kind = proto.trainer_spec.ModelType.Name(proto.trainer_spec.model_type).lower()
        raise NoVocabularyError(f"has tokenizer.kind = {kind!r}, where llama.cpp needs 'bpe'")
    if tokenizer.changes[tokenizer.adds_space :]:
        raise NoVocabularyError(f"has a tokenizer that {' and '.join(tokenizer.changes)}")
    if tokenizer.adds_space and any(piece.type == TokenType.USER_DEFINED for piece in proto.pieces):
        raise NoVocabularyError("has a tokenizer with symbols that adds a space to every text")
    # A whole piece is looked for before spaces become marks, and the others after.
    tokens = [
        piece.piece if piece.type == TokenType.NORMAL else piece_spelling(tokenizer, token, piece)
        for token, piece in enumerate(proto.pieces)
    ]
    keys = {
        "model": "llama",
        "scores": [piece.score for piece in proto.pieces],
        "add_space_prefix": tokenizer.adds_space,
        "unknown_token_id": tokenizer.unknown_id,
    }
    return Vocabulary(tokens, [piece.type for piece in proto.pieces], keys)


def _from_json(tokenizer: JsonTokenizer) -> Vocabulary:
    description = json.loads(tokenizer.files()[JSON_FILE])
    parsed, model = tokenizers.Tokenizer.from_buffer(tokenizer.files()[JSON_FILE]), description["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise NoVocabularyError("has a tokenizer that is not plain BPE")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    names, added = {token: name for name, token in parsed.get_vocab().items()}, parsed.get_added_tokens_decoder()
    tokens = [names.get(token, f"<|reloom_{token}|>") for token in range(tokenizer.vocab_size)]
    types = [TokenType.NORMAL if token in names else TokenType.UNUSED for token in range(len(tokens))]
    for token in names:
        if not tokenizer.token_bytes(token):
            types[token] = TokenType.CONTROL
        elif token in added:
            types[token] = TokenType.USER_DEFINED
    if not model.get("byte_fallback"):
        rules = list(map(" ".join, merges))
        return Vocabulary(tokens, types, {"model": "gpt2", "pre": _split_name(parsed, model), "merges": rules})
    _require_only_marks(parsed)
    for token, name in names.items():
        if len(name) == len("<0x00>") and len(tokenizer.token_bytes(token)) == 1:
            types[token] = TokenType.BYTE
        elif types[token] == TokenType.USER_DEFINED and SPACE_MARK in name:  # Only a normalised one matches spaces.
            if added[token].normalized:
                tokens[token] = name.replace(SPACE_MARK, " ")
            else:
                types[token] = TokenType.NORMAL
    ranks = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
    after_marker = tokenizer.encode_marked(tokenizer.token_name(tokenizer.special.end) + "a")[0]
    keys = {
        "model": "llama",
        "scores": [ranks.get(name, _NEVER_MERGED) for name in tokens],
        "add_space_prefix": tokenizer.decode(after_marker) == " a",
    }
    return Vocabulary(tokens, types, keys)


def _split_name(parsed: tokenizers.Tokenizer, model: Mapping[str, Any]) -> str:
    """Files spell one way of splitting in several ways, so it is told by what it does."""
    composed = tokenizers.normalizers.NFC().normalize_str(_PROBE)  # Qwen's. Nearly all text is in that form already.
    if parsed.normalizer and parsed.normalizer.normalize_str(_PROBE + "ﬁ ") not in (_PROBE + "ﬁ ", composed + "ﬁ "):
        raise NoVocabularyError("has a tokenizer that normalises characters")
    words = parsed.pre_tokenizer and parsed.pre_tokenizer.pre_tokenize_str(_PROBE)
    for name, (patterns, skips_merges) in _SPLITS.items():
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        known = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
        if known.pre_tokenize_str(_PROBE) == words and skips_merges == bool(model.get("ignore_merges")):
            return name
    raise NoVocabularyError("has a tokenizer that splits words unlike GPT-2's, SmolLM's, Qwen's and Llama 3's")


def _require_only_marks(parsed: tokenizers.Tokenizer) -> None:
    """llama.cpp turns spaces into marks, and then merges across the whole text."""
    text = parsed.normalizer.normalize_str(_PROBE) if parsed.normalizer else _PROBE
    words = [word for word, _ in parsed.pre_tokenizer.pre_tokenize_str(text)] if parsed.pre_tokenizer else [text]
    if [word.removeprefix(SPACE_MARK) for word in words] != [_PROBE.replace(" ", SPACE_MARK)]:
        raise NoVocabularyError("has a tokenizer that normalises or splits text before it merges pieces")
