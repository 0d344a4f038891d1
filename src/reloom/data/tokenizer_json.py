"""A Hugging Face `tokenizer.json`: byte-level BPE, or pieces with byte fallback."""

import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import normalizers

from reloom.data.tokenizer import IDS_FILE, JSON_FILE, SPACE_MARK, SpecialIds, Tokenizer, require_unicode

GPT2_END = "<|endoftext|>"
MAX_VOCAB_SIZE = 1 << 22
# A control token's spelling in a text is broken by noncharacters. The normaliser, which runs once control tokens
# have been found, takes them out again.
ESCAPE = "\ufdd0"
_BREAK, _LITERAL = f"{ESCAPE}\ufdd1", f"{ESCAPE}\ufdd2"
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


@dataclasses.dataclass(frozen=True)
class TokenIds:
    """What a model's other files say about its tokenizer."""

    start: int
    end: int
    pad: int
    starts_text: bool  # Whether a text to be continued begins with the start token.
    control: Sequence[int] = ()  # Special tokens that `tokenizer.json` does not mark so.
    markers: Sequence[int] = ()  # Other added tokens that the chat template uses. Only answers may spell them.
    vocab_size: int = 0  # The model's, where it has rows that no token uses.

    def file(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()


class JsonTokenizer(Tokenizer):
    """Without `ids` it is GPT-2's kind, whose one special token does all the framing."""

    def __init__(self, description: bytes, ids: TokenIds | None = None) -> None:
        self._files = {JSON_FILE: description} | ({IDS_FILE: ids.file()} if ids else {})
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_buffer(description)
        decoders = _types(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else set()
        if ids is None:
            end = tokenizer.token_to_id(GPT2_END)
            if end is None or "ByteLevel" not in decoders:
                raise ValueError(f"it is not a byte-level BPE with an {GPT2_END} token")
            ids = TokenIds(end, end, end, starts_text=False)
        if decoders.isdisjoint(("ByteLevel", "ByteFallback")):
            raise ValueError("it is neither byte-level nor has byte fallback")
        if not 0 <= ids.vocab_size <= MAX_VOCAB_SIZE:
            raise ValueError(f"its model's vocabulary is over the limit of {MAX_VOCAB_SIZE:,}")
        self.special = SpecialIds(ids.pad, ids.start, ids.end, ids.end)
        self.starts_text_prompts = ids.starts_text
        added = self._mark_control_tokens(ids)
        self.byte_level = "ByteLevel" in decoders
        self._bytes = _all_bytes(tokenizer.get_vocab(), added, self.byte_level, ids.vocab_size)
        self.control_ids = tuple(i for i, piece in enumerate(self._bytes) if not piece and i != ids.end)
        control = [token.content for token in added.values() if token.special]
        self._control = _first_letters(control)
        self._control_and_markers = _first_letters([*control, *(added[token].content for token in ids.markers)])
        inner = {letter for token in added.values() for letter in token.content[1:]}
        self._dividers = {  # Control tokens before which a text can be cut, with no change to its ids.
            token: entry.content
            for token, entry in added.items()
            if entry.special and not (entry.lstrip or entry.single_word or entry.content[:1] in inner)
        }
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.post_processor = None
        unescaping = [normalizers.Replace(_BREAK, ""), normalizers.Replace(_LITERAL, ESCAPE)]
        tokenizer.normalizer = normalizers.Sequence([*unescaping, *filter(None, [tokenizer.normalizer])])
        self.adds_space = self.decode(self.encode("a")) == " a"
        normalises = "Ae\u0301ﬁ" not in self.decode(self.encode("Ae\u0301ﬁ"))
        ways = {"normalises characters": normalises, "adds a space to every text": self.adds_space}
        self.changes = tuple(way for way, applies in ways.items() if applies)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._tokenizer.encode_batch_fast([self.escaped(text) for text in texts], add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encoded]

    def escaped(self, text: str, markers: bool = False) -> str:
        """`text` in a form that `encode_marked` reads as text, whatever control tokens, or `markers`, it spells."""
        pattern = self._control_and_markers if markers else self._control
        return pattern.sub(lambda match: match[0] + _BREAK, require_unicode(text).replace(ESCAPE, _LITERAL))

    def encode_marked(self, text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids of a text that spells control tokens, and the characters at which each starts and ends."""
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = self._tokenizer.encode_batch([require_unicode(text)], add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return np.array(encoding.ids, np.int32), starts, ends

    def encode_alike(self, texts: Sequence[str], divider: int) -> list[list[int]]:
        """The ids of `encode_marked` for texts that overlap. What lies between two `divider`s is encoded once."""
        cut = [[text] for text in texts]
        if name := self._dividers.get(divider):
            cut = [[first, *(name + part for part in rest)] for first, *rest in (text.split(name) for text in texts)]
        parts = list(map(require_unicode, set(itertools.chain(*cut))))
        encoded = self._tokenizer.encode_batch_fast(parts, add_special_tokens=False)
        ids = {part: encoding.ids for part, encoding in zip(parts, encoded, strict=True)}
        return [list(itertools.chain(*map(ids.__getitem__, text))) for text in cut]

    def token_name(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or super().token_name(token)

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    def added_id(self, text: str) -> int | None:
        """Of the token that was added for this text, outside the learnt vocabulary."""
        return self._tokenizer.token_to_id(text) if self._tokenizer.model.token_to_id(text) is None else None

    def without(self, tokens: Sequence[int]) -> "JsonTokenizer":
        """These added tokens keep their ids under other names, so that their texts are spelt in pieces."""
        description, ids = json.loads(self._files[JSON_FILE]), TokenIds(**json.loads(self._files[IDS_FILE]))
        for entry in description["added_tokens"]:
            if entry["id"] in tokens:
                entry |= {"content": f"<|unused_{entry['id']}|>", "special": True}
        markers = [token for token in ids.markers if token not in tokens]
        return JsonTokenizer(json.dumps(description).encode(), dataclasses.replace(ids, markers=markers))

    def prepared_description(self) -> bytes:
        """A `tokenizer.json` with which any program can do as `encode_marked` does."""
        return self._tokenizer.to_str().encode()

    def escapes(self) -> list[tuple[str, str]]:
        """The patterns and replacements with which any program can escape a user's text as `escaped` does."""
        return [(ESCAPE, _LITERAL), (self._control_and_markers.pattern, rf"\g<0>{_BREAK}")]

    def _mark_control_tokens(self, ids: TokenIds) -> dict[int, tokenizers.AddedToken]:
        """Returns the added tokens. Those that text must not spell are then looked for before normalising."""
        added = self._tokenizer.get_added_tokens_decoder()
        control = {*self.special, *ids.control, *(token for token in added if added[token].special)}
        changed = []
        for token in sorted({*control, *ids.markers}):
            if (name := self._tokenizer.id_to_token(token)) is None:
                raise ValueError(f"it has no token {token}")
            old = added.get(token) or tokenizers.AddedToken(name, normalized=True)
            if old.normalized or old.special != (token in control):
                edges = {"lstrip": old.lstrip, "rstrip": old.rstrip, "single_word": old.single_word}
                changed.append(tokenizers.AddedToken(name, special=token in control, normalized=False, **edges))
        self._tokenizer.add_tokens(changed)
        return self._tokenizer.get_added_tokens_decoder()


def _types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_types, decoder.get("decoders", ())))


def _first_letters(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, so that overlapping ones are all found."""
    rests = collections.defaultdict(list)
    for spelling in spellings:
        if spelling[1:]:
            rests[spelling[0]].append(re.escape(spelling[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)")


def _all_bytes(
    vocabulary: Mapping[str, int], added: Mapping[int, tokenizers.AddedToken], byte_level: bool, least: int
) -> list[bytes]:
    """What each id stands for. A control token, or an id with no token, stands for nothing."""
    if max(vocabulary.values()) >= MAX_VOCAB_SIZE:
        raise ValueError(f"its vocabulary is over the limit of {MAX_VOCAB_SIZE:,}")
    pieces, alphabet = [b""] * max(max(vocabulary.values()) + 1, least), _byte_level_alphabet()
    for piece, token in vocabulary.items():
        if token in added and added[token].special:
            continue
        if byte_level:
            pieces[token] = piece.encode() if token in added else bytes(alphabet[letter] for letter in piece)
        elif _BYTE_PIECE.fullmatch(piece):
            pieces[token] = bytes.fromhex(piece[3:5])
        else:
            pieces[token] = piece.replace(SPACE_MARK, " ").encode()
    return pieces


def _byte_level_alphabet() -> dict[str, int]:
    """Visible Latin-1 characters stand for their own byte; the other bytes follow in order from U+0100."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {chr(0x100 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
