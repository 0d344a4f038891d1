"""How text reaches a model, as plain data, for programs that cannot import Reloom."""

import dataclasses
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from reloom.data.framing import frame_prompt
from reloom.data.tokenizer import BYTE_LEVEL_FILE, MODEL_FILE, SPACE_MARK, Tokenizer
from reloom.generation.window import Window
from reloom.store.loading import LoadedModel


@dataclasses.dataclass(frozen=True)
class WindowRules:
    """What `Window` does, measured from it."""

    prefix: list[int]
    suffix: list[int]
    size: int
    longest_prompt: int  # Unframed. A longer one is cut to its last `kept` tokens.
    longest_response: int  # The window slides when this many have been written in it, or when it is full.
    kept: int
    keeps_response: bool  # Whether what was written stays after the suffix on sliding, or joins the context.

    @classmethod
    def of(cls, loaded: LoadedModel) -> "WindowRules":
        model = loaded.model
        frame = frame_prompt(loaded.tokenizer, [-1], "pairs" if model.has_encoder else loaded.kind)
        place, framing = frame.index(-1), len(frame) - 1
        kept = len(Window(loaded, [0] * (model.max_len + 1))) - framing
        return cls(
            prefix=frame[:place],
            suffix=frame[place + 1 :],
            size=model.max_len,
            longest_prompt=kept if model.has_encoder else model.max_len - framing,
            longest_response=Window(loaded, []).room,
            kept=kept,
            keeps_response=loaded.kind == "pairs" and not model.has_encoder,
        )


def prompting_record(loaded: LoadedModel) -> dict[str, Any]:
    tokenizer = loaded.tokenizer
    text = {
        "file": MODEL_FILE if MODEL_FILE in tokenizer.files() else BYTE_LEVEL_FILE,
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
