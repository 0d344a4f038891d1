"""All that is known of earlier formats. It reads them as today's, in memory; a folder changes only when it trains on.

Version 1 (release 0.1) described a run by config.gin and by the `identity` in run.json, and had no model.json or
template.json. Version 2 added those two, and kept the gin text in run.json. Version 3 keeps a `RunSpec` there.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from reloom.config.spec import RunSpec, is_training_only, split_secrets
from reloom.config.statements import Binding, Config, diff, parse_saved
from reloom.data import download
from reloom.data.entries import digest
from reloom.data.templates import Template, plain_template
from reloom.data.tokenizer import Tokenizer
from reloom.errors import UserError
from reloom.resources import SAMPLE_TRAIN, user_cache
from reloom.store import files
from reloom.store.results import MetricsLog
from reloom.store.stored import CONFIG_FILE, TEMPLATE_FILE

OLD_MANIFEST = "checkpoint.json"  # In version 1 it lay beside the arrays, and marked a checkpoint as whole.
_UNCHANGED = ("files", "tokenizer", "descriptions", "written", "has_saved")
_DATA_FACTS = ("tokenizer", "training data", "validation data")


def run_index(folder: epath.Path, old: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Today's fields of run.json, and the full URLs that the old ones held."""
    new: dict[str, Any] = {name: old[name] for name in _UNCHANGED if name in old}
    if not (record := old["record"]):
        return new, {}
    if old.get("config"):
        settings = parse_saved(old["config"])
    else:
        settings, checksums = _version_1_settings(folder / old["files"].get(CONFIG_FILE, CONFIG_FILE), record)
        new |= {"written": new.get("written", {}) | {CONFIG_FILE: checksums}, "has_saved": _has_saved(folder)}
    settings, addresses = split_secrets(settings)
    settings = Config(settings.imports, tuple(dataclasses.replace(b, origin="saved") for b in settings.bindings))
    spec = RunSpec(settings, Path.cwd(), presets=None)
    above = [] if files.is_remote(folder) else [Path(folder), *Path(folder).parents]
    directory = spec.likeliest_directory([Path.cwd(), *above])  # None was noted.
    # The packaged sample reads as it did, so it must not pass for another reading of a user's file that is not found.
    has_own_files = bool(settings.by_key().get("data.train")) or (directory / SAMPLE_TRAIN).exists()
    if has_own_files:  # Those versions read a file that is ambiguous, and did not stop.
        guess = Binding("data", "guess", True, "run.json", origin="saved")
        settings = Config(settings.imports, (*settings.bindings, guess))
    new["spec"] = dataclasses.replace(spec, settings=settings, directory=directory).to_json()
    new["record"] = {
        **{name: record[name] for name in ("kind", "model", "parameters", "tokenizer_fingerprint")},
        "data": {name: record["identity"][name] for name in _DATA_FACTS},
        "origin": record.get("origin"),
        "revisions": record.get("commits") or {},
        "has_older_readers": has_own_files,
    }
    return new, addresses


def kept_downloads(spec: RunSpec, addresses: Mapping[str, str]) -> dict[str, str]:
    """The revisions of the copies that an old run trained on, which were named after their URLs."""
    urls = {name: addresses.get(name, name) for name in spec.data_names if download.is_url(name)}
    copies = {name: user_cache() / "downloads" / digest(url) for name, url in urls.items()}
    return {name: download.keep(copy, urls[name]) for name, copy in copies.items() if copy.is_file()}


def descriptions_in_bundle(version: int) -> set[str]:
    return {TEMPLATE_FILE} if version > 1 else set()


def template(kind: str, tokenizer: Tokenizer) -> Template:
    """That of a run or a bundle with no template.json."""
    return plain_template(kind, tokenizer)


def _version_1_settings(path: epath.Path, record: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """The file may have been edited or lost, so the record has the last word on the model.

    Also returns the file's checksum, if it holds nothing but what the settings now do.
    """
    recorded = parse_saved("".join(f"{key} = {value}\n" for key, value in record["identity"].items() if "." in key))
    content = files.read_if_present(path) or b""
    try:
        written = parse_saved(content.decode())
    except (UnicodeDecodeError, UserError):
        return recorded, []
    read = {binding.selector for binding in recorded.model_part().bindings} - {"run", "data"}
    shared = {binding.parameter for binding in recorded.bindings if binding.selector == "sizes"} | {"max_len"}
    added = written.model_part().where(
        lambda b: (
            not (recorded.find(b.key) or is_training_only(b.key)) and (b.selector in read or b.parameter in shared)
        )
    )
    is_own = not (added.bindings or diff(recorded.by_key(), written.by_key())) and written.text().encode() == content
    settings = written.where(lambda binding: binding not in added.bindings) + recorded
    return settings, [files.sha256(content)] * is_own


def _has_saved(folder: epath.Path) -> bool:
    """Version 1 saved after its first evaluation, and a kill then left a draft."""
    left = [name for name in files.names_in(folder / "checkpoints") if name[0].isdecimal()]
    was_evaluated = any("val_loss" in report for report in MetricsLog(folder / "metrics.jsonl").read())
    return any(".damaged" in name for name in left) or (was_evaluated and not left)
