"""A run's tokenizer in other programs' terms: SentencePiece's, `AutoTokenizer`'s and llama.cpp's."""

import dataclasses
import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from reloom.data.templates import Template
from reloom.data.templates.base import jinja_history
from reloom.data.templates.chat import ChatTemplate
from reloom.data.tokenizer import JSON_FILE, MODEL_FILE, SPACE_MARK, ModelProto, SentencePieceTokenizer, Tokenizer
from reloom.data.tokenizer_json import JsonTokenizer
from reloom.errors import UserError
from reloom.models.families.matching import MisfitError
from reloom.store.files import to_json

_Piece = ModelProto.SentencePiece  # llama.cpp numbers its types of token alike.
_PATH_FIELDS = (
    *(("trainer_spec", field) for field in ("input", "model_prefix", "seed_sentencepieces_file")),
    *((spec, "normalization_rule_tsv") for spec in ("normalizer_spec", "denormalizer_spec")),
)
_ROLES = {"pad_token": "pad", "bos_token": "start", "sep_token": "sep", "eos_token": "end"}
_PROBES = (
    "Hello, world!",
    "  two  spaces,\ta tab and\na line break ",
    f"a literal {SPACE_MARK} mark, <0x41>, <pad>, <start>, <sep>, <end>, <unk> and </s>",
    "안녕하세요 naïve Ｗｉｄｅ 🙂",
)
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LINES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASES = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+%(suffix)s|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*%(suffix)s"
    r"|%(digits)s| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WITH_MARKS = _LINES.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
# llama.cpp's names for ways to split text before merging: the patterns, and whether a whole word skips the merges.
_SPLITS = {
    "gpt-2": ([_WORDS], False),
    "smollm": ([r"\p{N}", _WORDS], False),
    "qwen2": ([_LINES % r"\p{N}"], False),
    "llama-bpe": ([_LINES % r"\p{N}{1,3}"], True),
    "dbrx": ([_LINES % r"\p{N}{1,3}"], False),
    "qwen35": ([_WITH_MARKS % r"\p{N}"], False),
    "tekken": ([_CASES % {"suffix": "", "digits": r"\p{N}"}], True),
    "gpt-4o": ([_CASES % {"suffix": "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "digits": r"\p{N}{1,3}"}], False),
}
_SPLIT_PROBE = "It's I'LL camelCase,  (a/b) 1234567 x1\t\ty ...\n\n  z\r\n/ne\u0301e 한글 漢字かな हिन्दी ٣٤ 🙂!\n"
_NEVER_MERGED = -1e9
# llama.cpp stops at each of these. The last three are otherwise for filling in code.
GGUF_END_KEYS = tuple(f"{role}_token_id" for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))


def without_paths(template: Template) -> Template:
    """SentencePiece's trainer notes in a model where its files lay. Reloom's own models are given no files."""
    tokenizer = template.tokenizer
    if not isinstance(tokenizer, SentencePieceTokenizer):
        return template
    proto = ModelProto.FromString(tokenizer.files()[MODEL_FILE])
    size = proto.ByteSize()
    for spec, field in _PATH_FIELDS:
        if proto.HasField(spec):
            part = getattr(proto, spec)
            if field in part.DESCRIPTOR.fields_by_name:
                part.ClearField(field)
            else:  # SentencePiece 0.2.2 has no name for the seed file.
                part.DiscardUnknownFields()
    if proto.ByteSize() == size:
        return template
    return dataclasses.replace(template, tokenizer=SentencePieceTokenizer(proto.SerializeToString(), tokenizer.symbols))


def standalone_tokenizer(tokenizer: Tokenizer) -> dict[str, bytes]:
    if isinstance(tokenizer, JsonTokenizer):
        return {JSON_FILE: tokenizer.prepared_description()}
    return {MODEL_FILE: _completed_model(tokenizer).SerializeToString()}


def _completed_model(tokenizer: Tokenizer) -> ModelProto:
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


def _spelling(tokenizer: Tokenizer, token: int, piece: Any) -> str:
    """Spaces are written as spaces, which leaves a literal U+2581 to be spelt in bytes, as the run spells it."""
    if piece.type == _Piece.BYTE:
        return piece.piece
    if text := tokenizer.token_bytes(token).decode():
        return text
    # transformers finds these spellings in any text, so they are ones that ordinary text does not hold.
    roles = {token: role for role, token in tokenizer.special._asdict().items()} | {tokenizer.unknown_id: "unk"}
    return f"<|reloom_{roles.get(token, token)}|>"


# For `AutoTokenizer`.


def hub_tokenizer(template: Template, max_length: int) -> dict[str, bytes]:
    tokenizer = template.tokenizer
    if isinstance(template, ChatTemplate):  # Its tokenizer.json is the published one, and stays as it is.
        description, spell = tokenizer.files()[JSON_FILE], tokenizer.token_name
        names = {"pad_token": spell(tokenizer.special.pad), "eos_token": spell(tokenizer.special.end)} | template.tokens
    else:
        translated = _framing_tokenizer(template)
        _require_same_ids(translated, template)
        description, spell = translated.to_str().encode(), lambda token: str(translated.id_to_token(token))
        names = {name: spell(getattr(tokenizer.special, role)) for name, role in _ROLES.items()}
    if forgetting := jinja_history(template):  # In prompts alone: a conversation to train on must stay whole.
        forgetting = f"{{% if add_generation_prompt %}}{forgetting}{{% endif %}}"
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # Any other class would rebuild the tokenizer in its own way.
        "model_max_length": max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "chat_template": forgetting + template.jinja(spell),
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
    proto = _completed_model(tokenizer)
    pieces = dict(enumerate(proto.pieces))
    spellings = [_spelling(tokenizer, token, piece) for token, piece in pieces.items()]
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


# For llama.cpp, which shares two kinds with Reloom: scored pieces, and byte-level BPE.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: Sequence[int]
    keys: Mapping[str, Any]  # The others under `tokenizer.ggml`.
    model_name: str | None = None  # One that changes how llama.cpp reads text.


def gguf_vocabulary(template: Template) -> Vocabulary:
    tokenizer = template.tokenizer
    if len(template.end_ids) > len(GGUF_END_KEYS):
        raise MisfitError(f"has {len(template.end_ids)} end tokens, where a GGUF file holds {len(GGUF_END_KEYS)}")
    vocabulary = _from_json(tokenizer) if isinstance(tokenizer, JsonTokenizer) else _from_sentencepiece(tokenizer)
    if len(set(vocabulary.tokens)) < len(vocabulary.tokens):
        raise MisfitError("has a tokenizer in which two ids stand for the same text")
    return vocabulary


def _from_sentencepiece(tokenizer: Tokenizer) -> Vocabulary:
    assert isinstance(tokenizer, SentencePieceTokenizer)
    proto = _completed_model(tokenizer)
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        kind = proto.trainer_spec.ModelType.Name(proto.trainer_spec.model_type).lower()
        raise MisfitError(f"has tokenizer.kind = {kind!r}, where llama.cpp needs 'bpe'")
    if tokenizer.changes[tokenizer.adds_space :]:
        raise MisfitError(f"has a tokenizer that {' and '.join(tokenizer.changes)}")
    if tokenizer.adds_space and any(piece.type == _Piece.USER_DEFINED for piece in proto.pieces):
        raise MisfitError("has a tokenizer with symbols that adds a space to every text")
    # A whole piece is looked for before spaces become marks, and the others after.
    tokens = [
        piece.piece if piece.type == _Piece.NORMAL else _spelling(tokenizer, token, piece)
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
        raise MisfitError("has a tokenizer that is not plain BPE")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    names, added = {token: name for name, token in parsed.get_vocab().items()}, parsed.get_added_tokens_decoder()
    tokens = [names.get(token, f"<|reloom_{token}|>") for token in range(tokenizer.vocab_size)]
    types = [_Piece.NORMAL if token in names else _Piece.UNUSED for token in range(len(tokens))]
    for token in names:
        if not tokenizer.token_bytes(token):
            types[token] = _Piece.CONTROL
        elif token in added:
            types[token] = _Piece.USER_DEFINED
    if not model.get("byte_fallback"):
        rules = list(map(" ".join, merges))
        return Vocabulary(tokens, types, {"model": "gpt2", "pre": _split_name(parsed, model), "merges": rules})
    _require_only_marks(parsed)
    for token, name in names.items():
        if len(name) == len("<0x00>") and len(tokenizer.token_bytes(token)) == 1:
            types[token] = _Piece.BYTE
        elif types[token] == _Piece.USER_DEFINED and SPACE_MARK in name:  # Only a normalised one matches spaces.
            if added[token].normalized:
                tokens[token] = name.replace(SPACE_MARK, " ")
            else:
                types[token] = _Piece.NORMAL
    ranks = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
    after_marker = tokenizer.encode_marked(tokenizer.token_name(tokenizer.special.end) + "a")[0]
    keys = {
        "model": "llama",
        "scores": [ranks.get(name, _NEVER_MERGED) for name in tokens],
        "add_space_prefix": tokenizer.decode(after_marker) == " a",
    }
    # Phi-3's control tokens swallow the white space after them. llama.cpp does so by the name, and needs these four.
    strips = any(token.rstrip for token in added.values()) and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(tokens)
    return Vocabulary(tokens, types, keys, "phi-3" if strips else None)


def _split_name(parsed: tokenizers.Tokenizer, model: Mapping[str, Any]) -> str:
    """Files spell one way of splitting in several ways, so it is told by what it does."""
    composed = normalizers.NFC().normalize_str(_SPLIT_PROBE)  # Qwen's. Nearly all text is in that form already.
    if parsed.normalizer and parsed.normalizer.normalize_str(_SPLIT_PROBE + "ﬁ ") not in (
        _SPLIT_PROBE + "ﬁ ",
        composed + "ﬁ ",
    ):
        raise MisfitError("has a tokenizer that normalises characters")
    words = parsed.pre_tokenizer and parsed.pre_tokenizer.pre_tokenize_str(_SPLIT_PROBE)
    for name, (patterns, skips_merges) in _SPLITS.items():
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        known = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
        if known.pre_tokenize_str(_SPLIT_PROBE) == words and skips_merges == bool(model.get("ignore_merges")):
            return name
    raise MisfitError("has a tokenizer that splits words unlike those of the families that Reloom knows")


def _require_only_marks(parsed: tokenizers.Tokenizer) -> None:
    """llama.cpp turns spaces into marks, and then merges across the whole text."""
    text = parsed.normalizer.normalize_str(_SPLIT_PROBE) if parsed.normalizer else _SPLIT_PROBE
    words = [word for word, _ in parsed.pre_tokenizer.pre_tokenize_str(text)] if parsed.pre_tokenizer else [text]
    if [word.removeprefix(SPACE_MARK) for word in words] != [_SPLIT_PROBE.replace(" ", SPACE_MARK)]:
        raise MisfitError("has a tokenizer that normalises or splits text before it merges pieces")
