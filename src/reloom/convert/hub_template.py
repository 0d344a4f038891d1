"""The tokenizer and the template in a Hugging Face folder."""

import dataclasses
from collections.abc import Iterable

import tokenizers

from reloom.convert.families import GPT2, Family
from reloom.convert.hub_files import HubFiles
from reloom.data.pretrained import PRETRAINED_FILES, TEMPLATE_FILE, read_pretrained, read_sampling
from reloom.data.template import Template, plain_template, template_from_json
from reloom.data.tokenizer import JSON_FILE, TOKENIZER_FILES, tokenizer_from_files
from reloom.errors import UserError

RECORD_FILE = "export.json"
_MODEL_FILES = ("config.json", "generation_config.json")


def read_template(model: HubFiles, family: Family, adapter: HubFiles | None = None) -> Template:
    """An adapter that comes with a tokenizer was trained with that one."""
    hub = adapter if adapter and adapter.find(JSON_FILE) else model
    record = hub.read_json(RECORD_FILE) or {}
    if record.get("format") in ("reloom-huggingface", "reloom-peft"):  # It keeps the run's own tokenizer too.
        tokenizer = tokenizer_from_files(_read(hub, TOKENIZER_FILES))
        if "template" in record:
            return template_from_json(record["template"], tokenizer)
        return plain_template("pairs" if record.get("kind") == "pairs" else "text", tokenizer)
    files = _read(model, _MODEL_FILES) | _read(hub, (name for name in PRETRAINED_FILES if name not in _MODEL_FILES))
    return dataclasses.replace(_foreign_template(hub, family, files), sampling=read_sampling(files))


def _foreign_template(hub: HubFiles, family: Family, files: dict[str, bytes]) -> Template:
    if JSON_FILE not in files:
        if family is not GPT2:
            raise hub.missing(JSON_FILE, "Load its tokenizer in transformers, and `save_pretrained` it there.")
        files[JSON_FILE] = _from_vocabulary(hub)
    if family is not GPT2:
        return read_pretrained(files)
    # A GPT-2 continues a bare prompt, whether or not it has a template for conversations.
    if TEMPLATE_FILE in files or (hub.read_json("tokenizer_config.json") or {}).get("chat_template"):
        return read_pretrained(files).with_kind("text")
    return plain_template("text", tokenizer_from_files({JSON_FILE: files[JSON_FILE]}))


def _read(hub: HubFiles, names: Iterable[str]) -> dict[str, bytes]:
    return {name: path.read_bytes() for name in names if (path := hub.find(name))}


def _from_vocabulary(hub: HubFiles) -> bytes:
    """The tokenizer.json of a GPT-2 that is older than that format."""
    vocabulary, merges = hub.find("vocab.json"), hub.find("merges.txt")
    if not (vocabulary and merges):
        raise hub.missing("tokenizer.json, nor vocab.json with merges.txt", "Save the tokenizer there too.")
    try:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"{vocabulary} or {merges} is damaged ({error}). Copy or download them again.") from None
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer.to_str().encode()
