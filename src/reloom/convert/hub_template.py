"""The tokenizer and the template in a Hugging Face folder."""

import tokenizers

from reloom.convert.hub_files import HubFiles
from reloom.data.template import Template, plain_template
from reloom.data.tokenizer import JSON_FILE, TOKENIZER_FILES, tokenizer_from_files
from reloom.errors import UserError

RECORD_FILE = "export.json"


def read_template(hub: HubFiles) -> Template:
    """Reloom's own export keeps the run's tokenizer beside its translation, and its template in its record."""
    record = hub.read_json(RECORD_FILE) or {}
    is_ours = record.get("format") in ("reloom-huggingface", "reloom-peft")
    paths = {name: hub.find(name) for name in (TOKENIZER_FILES if is_ours else [JSON_FILE])}
    files = {name: path.read_bytes() for name, path in paths.items() if path}
    tokenizer = tokenizer_from_files(files or {JSON_FILE: _from_vocabulary(hub)})
    return plain_template("pairs" if is_ours and record.get("kind") == "pairs" else "text", tokenizer)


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
