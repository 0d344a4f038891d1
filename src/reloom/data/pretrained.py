"""The tokenizer and the template of a Hugging Face model, from its files."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from reloom.data.templates.base import Template
from reloom.data.templates.chat import ChatTemplate, worded_template
from reloom.data.templates.sandbox import TemplateError
from reloom.data.tokenizer import JSON_FILE
from reloom.data.tokenizer_json import JsonTokenizer, TokenIds
from reloom.errors import UserError

logger = logging.getLogger(__name__)

TEMPLATE_FILE = "chat_template.jinja"
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # The later one wins.
_CONFIGS = ("config.json", "generation_config.json")
PRETRAINED_FILES = (JSON_FILE, TEMPLATE_FILE, *_SETTINGS, *_CONFIGS)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MAX_TEMPLATE_CHARACTERS = 1 << 18
# As a share of a typical row's length. SmolLM2's end of turn is 0.015 from an unused row, and 0.14 once it is trained.
_TWIN_DISTANCE = 0.03
_ROWS_AT_ONCE = 8192
_TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")  # A chat model's files may give these no role.


def read_pretrained(files: Mapping[str, bytes]) -> Template:
    """`files` holds those of `PRETRAINED_FILES` that exist. A model with no chat template gets Reloom's."""
    if JSON_FILE not in files:
        raise UserError(f"the model has no {JSON_FILE}. Save its tokenizer with transformers, which writes one.")
    settings = {key: value for name in _SETTINGS for key, value in _object(files, name).items() if value is not None}
    configs = [_object(files, name) for name in _CONFIGS]
    try:
        source = _source(files, settings)
        tokens = {key: _spelling(value) for key, value in settings.items() if key.endswith("_token")}
        tokens = {key: spelling for key, spelling in tokens.items() if isinstance(spelling, str)}
        ids, ends = _token_ids(files[JSON_FILE], tokens, settings, configs, source or "")
        tokenizer = JsonTokenizer(files[JSON_FILE], ids)
        if source is None:
            return worded_template(tokenizer, "text", ends)
        return ChatTemplate(tokenizer, source=source, tokens=tokens, ends=ends).with_answer_end()
    except TemplateError as error:
        raise UserError(
            f"cannot use the model's chat template: it fails on one question and answer ({error.reason}). "
            f"In a copy of the model's folder, write a working {TEMPLATE_FILE}, or an empty one for Reloom's own."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(f"cannot use the model's {JSON_FILE}: {error}. Check its files, or choose another.") from None


def read_sampling(files: Mapping[str, bytes]) -> dict[str, float]:
    """The settings in `generation_config.json`. Where it asks for sampling, transformers' temperature is 1."""
    config = _object(files, "generation_config.json")
    settings = {name: config[name] for name in _SAMPLING if type(config.get(name)) in (int, float)}
    if config.get("do_sample") is False:
        return settings | {"temperature": 0}
    return {"temperature": 1.0} | settings if config.get("do_sample") else settings


def with_trained_end(template: Template, head: Callable[[], np.ndarray]) -> Template:
    """A base model may come with a chat template whose end of turn it never learnt, and adapters cannot teach it.

    Its turns then end as its documents did, and the tags that it never learnt either are spelt in pieces.
    `head` gives the output layer, with a row for each token.
    """
    if not isinstance(template, ChatTemplate):
        return template
    tokenizer = template.tokenizer
    named = (token for token in tokenizer.control_ids if tokenizer.token_name(token) in _ENDS_OF_TEXT)
    end, *others = dict.fromkeys([*template.ends, *named, tokenizer.special.pad, tokenizer.special.start])
    if not others or not _is_untrained(rows := head(), end, template.ends):
        return template
    trained = next((token for token in others if not _is_untrained(rows, token, template.ends)), None)
    if trained is None:
        return template
    old, new = map(tokenizer.token_name, (end, trained))
    logger.info(f"This base model never learnt its chat template's {old}, so turns end with {new} instead.")
    tags = [token for token in map(tokenizer.added_id, _TAGS) if token is not None]
    if unlearnt := [token for token in tags if _is_untrained(rows, token, template.ends)]:
        template = dataclasses.replace(template, tokenizer=tokenizer.without(unlearnt))
    return template.ending_with(trained).with_history(0)


def _is_untrained(rows: np.ndarray, token: int, ends: Sequence[int]) -> bool:
    """Tokens that never occurred get the same updates, so their rows end up alike. One end may be a copy of another."""
    row, lengths, distances = rows[token].astype(np.float32), [], []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE].astype(np.float32)
        lengths.append(np.linalg.norm(part, axis=1))
        distances.append(np.linalg.norm(part - row, axis=1))
    nearest = np.delete(np.concatenate(distances), [token, *ends]).min()
    return bool(nearest < _TWIN_DISTANCE * np.median(np.concatenate(lengths)))


def _token_ids(
    description: bytes, tokens: dict[str, str], settings: dict[str, Any], configs: list[dict[str, Any]], source: str
) -> tuple[TokenIds, list[int]]:
    """Also returns every end id: the tokenizer's, the config's and the generation config's."""
    tokenizer = tokenizers.Tokenizer.from_buffer(description)
    added = tokenizer.get_added_tokens_decoder()

    def named(role: str) -> list[int]:
        found = [tokenizer.token_to_id(tokens[f"{role}_token"])] if f"{role}_token" in tokens else []
        for config in configs:
            value = config.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        known = [i for i in found if type(i) is int and 0 <= i < 2**32 and tokenizer.id_to_token(i) is not None]
        return list(dict.fromkeys(known))

    ends = named("eos")
    if not ends:
        raise ValueError("neither tokenizer_config.json nor config.json names an end token that it has")
    tokenizer.no_padding()
    processed = tokenizer.encode("a")
    opening = processed.ids[:1] if processed.special_tokens_mask[:1] == [1] else []
    extra = [*(settings.get("additional_special_tokens") or ()), *(settings.get("extra_special_tokens") or ())]
    names = {*tokens.values(), *map(_spelling, extra)}
    control = [i for i in sorted(added) if not added[i].special and (added[i].content in names or i in ends)]
    markers = [i for i in sorted(added) if added[i].content.strip() and added[i].content in source]
    ids = TokenIds(
        start=[*opening, *(i for i in named("bos") if i in added), ends[0]][0],
        end=ends[0],
        pad=next((i for i in named("pad") if i in added), ends[0]),
        starts_text=bool(opening),
        control=control,
        markers=[i for i in markers if not added[i].special and i not in control],
        vocab_size=configs[0].get("vocab_size") or 0,
    )
    return ids, ends


def _source(files: Mapping[str, bytes], settings: dict[str, Any]) -> str | None:
    source = files[TEMPLATE_FILE].decode() if TEMPLATE_FILE in files else settings.get("chat_template", "")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default", "")
    if len(source) > _MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"its chat template is over the limit of {_MAX_TEMPLATE_CHARACTERS:,} characters")
    return source if source.strip() else None


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return {**json.loads(files.get(name, b"{}"))}
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"the model's {name} is not a JSON object. Restore it, or download it again.") from None
