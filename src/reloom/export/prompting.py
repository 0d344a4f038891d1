"""How text reaches a model, as plain data, for programs that cannot import Reloom."""

import dataclasses
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from reloom.data.tokenizer import JSON_FILE, MODEL_FILE, SPACE_MARK, Tokenizer
from reloom.generation.window import WindowRules
from reloom.store.loading import LoadedModel


def prompting_record(loaded: LoadedModel) -> dict[str, Any]:
    tokenizer = loaded.tokenizer
    text = {
        "file": MODEL_FILE if MODEL_FILE in tokenizer.files() else JSON_FILE,
        "symbols": dict(tokenizer.symbols),
        "adds_space": tokenizer.adds_space,
        "literal_mark_ids": [] if tokenizer.changes else tokenizer.encode(SPACE_MARK),
    }
    return {"window": dataclasses.asdict(WindowRules.of(loaded)), "text": text}


def standalone_tokenizer(tokenizer: Tokenizer) -> dict[str, bytes]:
    files = tokenizer.files()
    return {MODEL_FILE: completed_model(tokenizer).SerializeToString()} if MODEL_FILE in files else files


def completed_model(tokenizer: Tokenizer) -> ModelProto:
    """The SentencePiece model with the ids that Reloom adds on loading written into it."""
    proto = ModelProto.FromString(tokenizer.files()[MODEL_FILE])
    for token in range(len(proto.pieces), tokenizer.vocab_size):
        proto.pieces.add(piece=f"<added:{token}>")
    for token in tokenizer.special:
        proto.pieces[token].type = ModelProto.SentencePiece.CONTROL
    for symbol in tokenizer.symbols:
        piece = proto.pieces[tokenizer.encode(symbol)[-1]]
        piece.piece, piece.type = symbol, ModelProto.SentencePiece.USER_DEFINED
    return proto
