"""How text reaches a model, as plain data, for programs that cannot import Reloom."""

import dataclasses
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from reloom.data.examples import Message
from reloom.data.template import Template
from reloom.data.templates.chat import ChatTemplate
from reloom.data.tokenizer import JSON_FILE, MODEL_FILE, SPACE_MARK, Tokenizer
from reloom.data.tokenizer_json import JsonTokenizer
from reloom.generation.prompts import WindowRules
from reloom.store.loading import LoadedModel

_PLACE, _BLANKS = "Reloom0prompt0here", "\t \t"


def prompt_template(loaded: LoadedModel) -> Template:
    """The template for a bare prompt, which an encoder reads as a question even if it learnt from text."""
    return loaded.template.with_kind("pairs") if loaded.model.has_encoder else loaded.template


def framing(loaded: LoadedModel) -> list[list[int]]:
    """The ids before and after a prompt. Those in `WindowRules` are shorter if a system turn crowds the window."""
    return list(prompt_template(loaded).frame("x")[::2])


def banned_ids(template: Template) -> list[int]:
    return sorted({*template.tokenizer.control_ids} - {*template.end_ids})


def prompting_record(loaded: LoadedModel) -> dict[str, Any]:
    tokenizer = loaded.tokenizer
    text = {
        "file": MODEL_FILE if MODEL_FILE in tokenizer.files() else JSON_FILE,
        "symbols": dict(tokenizer.symbols),
        "adds_space": tokenizer.adds_space,
        "json_byte_fallback": isinstance(tokenizer, JsonTokenizer) and not tokenizer.byte_level,
        "literal_mark_ids": [] if tokenizer.changes else tokenizer.encode(SPACE_MARK),
        **_wording(prompt_template(loaded)),
    }
    return {"window": dataclasses.asdict(WindowRules.of(loaded)), "framing": framing(loaded), "text": text}


def _wording(template: Template) -> dict[str, Any]:
    """What the template does to a prompt's text, found by giving it one."""
    if template.kind == "text":
        return {}
    if isinstance(template, ChatTemplate):
        padded = _BLANKS + _PLACE + _BLANKS
        text = template.rendered_prompt([Message("user", padded)])
        before, _, after = text.partition(padded if padded in text else _PLACE)
        return {"before": before, "after": after, "trims": padded not in text, "escapes": template.tokenizer.escapes()}
    before = "" if template.has_roles else template.prompt_text([Message("user", _PLACE)]).removesuffix(_PLACE)
    blank = template.frame(_BLANKS)
    return {"before": before, "blank": blank if blank == template.frame("") else None}


def standalone_tokenizer(tokenizer: Tokenizer) -> dict[str, bytes]:
    if isinstance(tokenizer, JsonTokenizer):
        return {JSON_FILE: tokenizer.prepared_description()}
    return {MODEL_FILE: completed_model(tokenizer).SerializeToString()}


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
