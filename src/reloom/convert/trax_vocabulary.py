"""Fits an old model's SentencePiece vocabulary to Reloom's framing ids, without moving any id that it has."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from reloom.data.tokenizer import MODEL_FILE, SPECIAL_PIECES, SentencePieceTokenizer, Tokenizer, tokenizer_from_files
from reloom.errors import UserError

_Piece = ModelProto.SentencePiece
_END = SPECIAL_PIECES[-1]
_ADDED_LOGIT_GAP = 20.0  # Low enough not to show in float32 probabilities, and near enough for fine-tuning to undo.


def adapt_tokenizer(path: Path, vocab_size: int, end_id: int | None, symbols: Mapping[str, str] | None) -> Tokenizer:
    """Ids below `vocab_size` keep their meaning. The framing ids that the model lacks come after them."""
    content = path.read_bytes()
    try:
        tokenizer_from_files({MODEL_FILE: content})
    except UserError:
        raise UserError(f"{path} is not a SentencePiece model. Give -tokenizer the model's bpe.model.") from None
    proto = ModelProto.FromString(content)
    if len(proto.pieces) > vocab_size:
        raise UserError(
            f"{path} has {len(proto.pieces)} pieces, but the checkpoint has embeddings for {vocab_size}. "
            "Give -tokenizer the file that the model was trained with."
        )
    _name_end(proto, end_id)
    symbols = dict(symbols or {})
    for piece in proto.pieces:
        # A prompt could spell such a piece in Trax. Under its own name it would become a framing id, which none can.
        if piece.type == _Piece.USER_DEFINED and piece.piece in SPECIAL_PIECES and piece.piece != _END:
            spelling, piece.piece = piece.piece, f"<trax:{piece.piece[1:]}"
            symbols[piece.piece] = spelling
    for token in range(len(proto.pieces), vocab_size):
        proto.pieces.add(piece=f"<unused:{token}>", type=_Piece.CONTROL)
    return SentencePieceTokenizer(proto.SerializeToString(), symbols)


def _name_end(proto: ModelProto, end_id: int | None) -> None:
    """The end is the chosen id, else an <end> piece, else SentencePiece's own end of sentence."""
    ids = {piece.piece: token for token, piece in enumerate(proto.pieces) if piece.type != _Piece.UNKNOWN}
    if end_id is None:
        end_id = ids.get(_END, ids.get(proto.trainer_spec.eos_piece))
        if end_id is None:
            return
    if end_id not in ids.values() or proto.pieces[end_id].type == _Piece.BYTE:
        raise UserError(f"-end_id {end_id} is the unknown id, a byte or outside the vocabulary. Give another id.")
    if _END in ids:
        proto.pieces[ids[_END]].piece = "<trax:end>"
    proto.pieces[end_id].piece = _END


def grow(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gives added ids the mean of the others. With a lowered bias, their logits stay far below the largest."""
    axes = [axis for axis, (old, new) in enumerate(itertools.zip_longest(weight.shape, shape)) if old != new]
    if not axes:
        return weight
    if len(axes) > 1 or weight.ndim != len(shape):
        raise UserError("this model's head cannot take added ids. Only a dense head can be imported.")
    (axis,) = axes
    mean = weight.mean(axis, keepdims=True) - (_ADDED_LOGIT_GAP if weight.ndim == 1 else 0)
    return np.concatenate([weight, np.repeat(mean, shape[axis] - weight.shape[axis], axis)], axis, dtype=np.float32)
