"""Text to ids and back. SentencePiece is here, and Hugging Face's tokenizers are in `tokenizer_json.py`."""

import abc
import collections
import functools
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError
from google.protobuf.runtime_version import VersionError

from reloom.data.examples import split_text
from reloom.data.options import TokenizerOptions
from reloom.errors import UserError

try:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
except VersionError:  # Its release 0.2.3 needs protobuf 7.36, and does not tell the installer.
    raise UserError("protobuf is too old for this SentencePiece. Run: pip install --upgrade protobuf") from None

TOKENIZER_FILES = ("bpe.model", "symbols.json", "tokenizer.json", "token_ids.json")
SAMPLE_CHARACTERS = {"bpe": 8_000_000, "unigram": 2_000_000}  # Larger corpora are sampled down to this.
_ALPHABET_SHARE = 0.75  # Single characters may take this much of the free ids; rarer ones are spelt in bytes.
_BOUNDARY = "\t"  # The trainer lets no piece contain a tab.


MODEL_FILE, SYMBOLS_FILE, JSON_FILE, IDS_FILE = TOKENIZER_FILES
SPECIAL_PIECES = ("<pad>", "<start>", "<sep>", "<end>")
SPACE_MARK = "▁"  # How SentencePiece spells a space.
_Piece = ModelProto.SentencePiece


class SpecialIds(NamedTuple):
    pad: int
    start: int
    sep: int
    end: int


class Tokenizer(abc.ABC):
    special: SpecialIds
    control_ids: tuple[int, ...]  # What generation must never produce. The end id is not among them.
    symbols: Mapping[str, str] = {}
    changes: tuple[str, ...] = ()  # How it alters text; empty if decoding undoes encoding.
    unknown_id: int | None = None
    adds_space = False  # Whether it puts a space before every text.
    starts_text_prompts = True
    _bytes: list[bytes]

    @abc.abstractmethod
    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """The int32 ids of each text, on all cores."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """All that `tokenizer_from_files` needs to rebuild this tokenizer."""

    @property
    def vocab_size(self) -> int:
        return len(self._bytes)

    @functools.cached_property
    def fingerprint(self) -> str:
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in self.files().items()}
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]

    @functools.cached_property
    def byte_counts(self) -> np.ndarray:
        return np.array([len(piece) for piece in self._bytes], np.int32)

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([require_unicode(text)])[0].tolist()

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self._bytes.__getitem__, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        return self._bytes[token]

    def token_name(self, token: int) -> str:
        """How to show a control token."""
        return dict(zip(self.special, SPECIAL_PIECES, strict=True)).get(token, f"<{token}>")


class SentencePieceTokenizer(Tokenizer):
    """Keeps the model's own ids, and adds any framing piece or symbol that it lacks after them."""

    def __init__(self, model: bytes, symbols: Mapping[str, str] | None = None) -> None:
        self._model = model
        self.symbols = dict(sorted((symbols or {}).items()))
        proto = ModelProto.FromString(model)
        if not proto.pieces:
            raise ValueError("it has no pieces")
        # No text can produce a control piece, whereas a user-defined one matches its own spelling.
        self.special = SpecialIds(*_claim_pieces(proto, SPECIAL_PIECES, _Piece.CONTROL))
        symbol_ids = _claim_pieces(proto, list(self.symbols), _Piece.USER_DEFINED)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._bytes = [_piece_bytes(piece.piece, piece.type) for piece in proto.pieces]
        for token, text in zip(symbol_ids, self.symbols.values(), strict=True):
            self._bytes[token] = text.encode()
        self.control_ids = tuple(i for i, piece in enumerate(self._bytes) if not piece and i != self.special.end)
        self.unknown_id = self._processor.unk_id()
        self.adds_space = proto.normalizer_spec.add_dummy_prefix
        ways = {
            "normalises characters": bool(proto.normalizer_spec.precompiled_charsmap),
            "collapses and trims spaces": proto.normalizer_spec.remove_extra_whitespaces,
            "adds a space to every text": self.adds_space,
            "loses characters outside its vocabulary": not proto.trainer_spec.byte_fallback,
        }
        self.changes = tuple(way for way, applies in ways.items() if applies)
        self._mark_ids = np.array([self._processor.piece_to_id(f"<0x{b:02X}>") for b in SPACE_MARK.encode()], np.int32)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        texts = spell_symbols(texts, self.symbols)
        encoded = self._encode(texts)
        if not self.changes:
            for index in [index for index, text in enumerate(texts) if SPACE_MARK in text]:
                # SentencePiece would read a literal mark as a space, so it is spelt in bytes.
                stretches = self._encode(texts[index].split(SPACE_MARK))
                encoded[index] = np.concatenate([ids for part in stretches for ids in (self._mark_ids, part)][1:])
        return encoded

    def files(self) -> dict[str, bytes]:
        symbols = {SYMBOLS_FILE: symbols_file(self.symbols)} if self.symbols else {}
        return {MODEL_FILE: self._model, **symbols}

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        # Each call starts its own threads, which takes longer than encoding one conversation does.
        threads = usable_cores() if sum(map(len, texts)) > 1 << 14 else 1
        return self._processor.encode(texts, return_type="numpy", num_threads=threads)


def tokenizer_from_files(files: Mapping[str, bytes]) -> Tokenizer:
    if MODEL_FILE in files:
        try:
            return SentencePieceTokenizer(files[MODEL_FILE], json.loads(files.get(SYMBOLS_FILE, b"{}")))
        except (DecodeError, RuntimeError, ValueError, TypeError) as error:
            raise UserError(f"{MODEL_FILE} is damaged or is no SentencePiece model ({error}). Restore it.") from None
    if JSON_FILE in files:
        from reloom.data.tokenizer_json import JsonTokenizer, TokenIds  # It builds on this module.

        try:
            return JsonTokenizer(
                files[JSON_FILE], TokenIds(**json.loads(files[IDS_FILE])) if IDS_FILE in files else None
            )
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            remedy = "Restore it" if IDS_FILE in files else "Give a GPT-2 tokenizer"
            raise UserError(f"Cannot use {JSON_FILE}: {error}. {remedy}.") from None
    raise UserError(f"The tokenizer is missing: there is neither {MODEL_FILE} nor {JSON_FILE}. Restore it.")


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The text is not valid Unicode at character {error.start + 1}. Send UTF-8.") from None
    return text


def symbols_file(symbols: Mapping[str, str]) -> bytes:
    return json.dumps(dict(symbols)).encode()


def spell_symbols(texts: list[str], symbols: Mapping[str, str]) -> list[str]:
    """Writes what each symbol stands for as that symbol, so that a prompt's newline meets a file's `/n`."""
    if not symbols:
        return texts
    spellings = {text: symbol for symbol, text in symbols.items()} | {symbol: symbol for symbol in symbols}
    pattern = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))
    return [pattern.sub(lambda match: spellings[match[0]], text) for text in texts]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _claim_pieces(proto: ModelProto, names: Sequence[str], piece_type: int) -> list[int]:
    ids = {piece.piece: token for token, piece in enumerate(proto.pieces) if piece.type != _Piece.UNKNOWN}
    taken = {piece.piece for piece in proto.pieces}
    for name in names:
        if name not in ids:
            ids[name] = len(proto.pieces)
            proto.pieces.add(piece=f"<{name}>" if name in taken else name)  # Some models call the unknown id <pad>.
        proto.pieces[ids[name]].type = piece_type
    return [ids[name] for name in names]


def _piece_bytes(piece: str, piece_type: int) -> bytes:
    if piece_type == _Piece.BYTE:
        return bytes.fromhex(piece[3:5])
    return piece.replace(SPACE_MARK, " ").encode() if piece_type in (_Piece.NORMAL, _Piece.USER_DEFINED) else b""


_RESERVED = f"\0{SPACE_MARK}▅"  # The trainer gives these a meaning of its own.


def train_tokenizer(texts: list[str], options: TokenizerOptions) -> SentencePieceTokenizer:
    """The vocabulary comes out smaller than asked for if the texts hold too few distinct pieces."""
    symbols = options.symbols or {}
    texts = spell_symbols(texts, symbols)
    for symbol in symbols:  # They are pieces already.
        texts = [text.replace(symbol, _BOUNDARY) for text in texts]
    free_ids = options.vocab_size - options.smallest_vocab_size
    sentences = _limit_alphabet([part for text in texts for part in split_text(text)], free_ids) if free_ids else []
    pad, start, sep, end = SPECIAL_PIECES
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(options.seed)
    sentencepiece.SentencePieceTrainer.train(
        # Without a piece for the space, it would fall back to the bytes of its mark.
        sentence_iterator=iter([" ", *sentences]),
        model_writer=model,
        model_type=options.kind,
        vocab_size=min(options.vocab_size, options.smallest_vocab_size + 2 * sum(map(len, sentences))),
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        byte_fallback=True,
        character_coverage=1.0,
        allow_whitespace_only_pieces=True,
        max_sentence_length=1 << 16,
        pad_id=0,
        pad_piece=pad,
        bos_id=1,
        bos_piece=start,
        eos_id=2,
        eos_piece=end,
        unk_id=3,
        control_symbols=[sep],
        user_defined_symbols=sorted(symbols),
        num_threads=4,  # Fixed, because unigram sums by thread and every machine must learn the same model.
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue(), symbols)


def _limit_alphabet(sentences: list[str], free_ids: int) -> list[str]:
    """Hides the rarest characters from the trainer, which aborts if the alphabet outgrows the vocabulary."""
    counts = collections.Counter("".join(sentences))
    ranked = [letter for letter, _ in counts.most_common() if letter not in f" {_BOUNDARY}{_RESERVED}"]
    room = int(free_ids * _ALPHABET_SHARE)
    hidden = {ord(letter): _BOUNDARY for letter in [*ranked[room:], *_RESERVED] if letter in counts}
    return [sentence.translate(hidden) for sentence in sentences] if hidden else sentences
