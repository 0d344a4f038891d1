"""Writes a run's tokenizer, and its template, as the files that `AutoTokenizer` loads."""

import random
from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from reloom.data.template import Template
from reloom.data.templates.chat import ChatTemplate
from reloom.data.tokenizer import JSON_FILE, SPACE_MARK, SentencePieceTokenizer, Tokenizer
from reloom.errors import UserError
from reloom.export.prompting import completed_model
from reloom.store.files import to_json

_Piece = ModelProto.SentencePiece
_ROLES = {"pad_token": "pad", "bos_token": "start", "sep_token": "sep", "eos_token": "end"}
_PROBES = (
    "Hello, world!",
    "  two  spaces,\ta tab and\na line break ",
    f"a literal {SPACE_MARK} mark, <0x41>, <pad>, <start>, <sep>, <end>, <unk> and </s>",
    "안녕하세요 naïve Ｗｉｄｅ 🙂",
)


def tokenizer_files(template: Template, max_length: int) -> dict[str, bytes]:
    tokenizer = template.tokenizer
    if isinstance(template, ChatTemplate):  # Its tokenizer.json is the published one, and stays as it is.
        description, spell = tokenizer.files()[JSON_FILE], tokenizer.token_name
        names = {"pad_token": spell(tokenizer.special.pad), "eos_token": spell(tokenizer.special.end)} | template.tokens
    else:
        translated = _framing_tokenizer(template)
        _require_same_ids(translated, template)
        description, spell = translated.to_str().encode(), lambda token: str(translated.id_to_token(token))
        names = {name: spell(getattr(tokenizer.special, role)) for name, role in _ROLES.items()}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # Any other class would rebuild the tokenizer in its own way.
        "model_max_length": max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "chat_template": template.jinja(spell),
        **names,
    }
    return tokenizer.files() | {JSON_FILE: description, "tokenizer_config.json": to_json(settings)}


def _framing_tokenizer(template: Template) -> tokenizers.Tokenizer:
    """It puts the template's ids round a single prompt."""
    tokenizer = template.tokenizer
    if isinstance(tokenizer, SentencePieceTokenizer):
        translated = _translate(tokenizer)
    else:
        translated = tokenizers.Tokenizer.from_buffer(tokenizer.files()[JSON_FILE])
        translated.add_special_tokens([translated.id_to_token(tokenizer.special.end)])
        translated.no_truncation()
        translated.no_padding()
    prefix, _, suffix = template.frame("x")
    sides = {"prefix": prefix, "suffix": suffix}
    translated.post_processor = processors.TemplateProcessing(
        single=["prefix", "$A", "suffix"],
        special_tokens=[
            {"id": side, "ids": ids, "tokens": list(map(translated.id_to_token, ids))} for side, ids in sides.items()
        ],
    )
    return translated


def _require_same_ids(translated: tokenizers.Tokenizer, template: Template) -> None:
    """Compares the translation with the run's tokenizer, on awkward texts and on a seeded jumble of its own pieces."""
    tokenizer, (prefix, _, suffix) = template.tokenizer, template.frame("x")
    is_unigram = isinstance(translated.model, models.Unigram)
    chance = random.Random(0)
    pieces = [piece for token in range(tokenizer.vocab_size) if (piece := tokenizer.decode([token])).isprintable()]
    jumbles = ["".join(chance.choices(pieces, k=12)) for _ in range(50)]
    for text in (*_PROBES, *filter(None, jumbles), *(f"a{s}b{t} c" for s, t in tokenizer.symbols.items())):
        ours, theirs = [*prefix, *tokenizer.encode(text), *suffix], translated.encode(text).ids
        # Unigram pieces in another order, as in '.' '..' for '..' '.', tie, and rounding decides between them.
        same_ids = ours == theirs or (is_unigram and sorted(ours) == sorted(theirs))
        if not same_ids or translated.decode(theirs) != tokenizer.decode(ours):
            raise _untranslatable(f"it would read {text!r} differently")


def _translate(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    proto = completed_model(tokenizer)
    pieces = dict(enumerate(proto.pieces))
    spellings = [piece_spelling(tokenizer, token, piece) for token, piece in pieces.items()]
    if len(set(spellings)) < len(spellings):
        raise _untranslatable("two of its ids stand for the same text")
    scores = {token: piece.score for token, piece in pieces.items() if piece.type == _Piece.NORMAL}
    unknown, fallback = tokenizer.unknown_id, proto.trainer_spec.byte_fallback
    assert unknown is not None
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        ids = {spelling: token for token, spelling in enumerate(spellings)}
        merges = _merges([spellings[token] for token in sorted(scores, key=lambda token: -scores[token])])
        translated = tokenizers.Tokenizer(
            models.BPE(ids, merges, unk_token=spellings[unknown], fuse_unk=True, byte_fallback=fallback)
        )
    elif proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        scored = [(spelling, scores.get(token, 0.0)) for token, spelling in enumerate(spellings)]
        translated = tokenizers.Tokenizer(models.Unigram(scored, unknown, fallback))
        # Or it would take the text '<0x41>' for that byte's piece.
        translated.pre_tokenizer = pre_tokenizers.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous")
    else:
        raise _untranslatable("it is neither BPE nor unigram")
    translated.normalizer = normalizers.Sequence(_normalisers(tokenizer, proto.normalizer_spec))
    translated.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    control = sorted({*tokenizer.control_ids, tokenizer.special.end})
    translated.add_special_tokens([spellings[token] for token in control])
    whole = [token for token, piece in pieces.items() if piece.type == _Piece.USER_DEFINED]
    # They are found after normalising, where a symbol has become its text; but that would also put a space before them.
    translated.add_tokens([AddedToken(spellings[token], normalized=not tokenizer.adds_space) for token in whole])
    return translated


def piece_spelling(tokenizer: Tokenizer, token: int, piece: Any) -> str:
    """Spaces are written as spaces, which leaves a literal U+2581 to be spelt in bytes, as the run spells it."""
    if piece.type == _Piece.BYTE:
        return piece.piece
    if text := tokenizer.token_bytes(token).decode():
        return text
    # transformers finds these spellings in any text, so they are ones that ordinary text does not hold.
    roles = {token: role for role, token in tokenizer.special._asdict().items()} | {tokenizer.unknown_id: "unk"}
    return f"<|reloom_{roles.get(token, token)}|>"


def _merges(ranked: list[str]) -> list[tuple[str, str]]:
    """SentencePiece keeps no merges: it joins whichever two neighbours make the best piece."""
    known = set(ranked)
    splits = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return [(left, right) for left, right in splits if left in known and right in known]


def _normalisers(tokenizer: Tokenizer, spec: Any) -> list[Any]:
    steps: list[Any] = [normalizers.Replace(s, text) for s, text in tokenizer.symbols.items() if s != text]
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if tokenizer.changes:
        steps.append(normalizers.Replace(SPACE_MARK, " "))
    return [*steps, normalizers.Prepend(" ")] if spec.add_dummy_prefix else steps


def _untranslatable(reason: str) -> UserError:
    return UserError(
        f"this run's tokenizer cannot be written as a tokenizer.json: {reason}. "
        "Use -format bundle, stablehlo or savedmodel."
    )
