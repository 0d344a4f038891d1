"""Turns the names that users give into local files."""

from collections.abc import Mapping
from pathlib import Path

from reloom.data.tokenizer import SentencePieceTokenizer, Tokenizer


def find_tokenizer(name: str, symbols: Mapping[str, str] | None = None) -> Tokenizer:
    return SentencePieceTokenizer(Path(name).read_bytes(), symbols)
