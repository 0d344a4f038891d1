"""A run's data: prepared as its settings say, and described so that it can be compared with what it trained on."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reloom.config.layering import Draft
from reloom.data.mixture import Data, MixedCache
from reloom.data.options import TokenizerOptions
from reloom.data.prepare import Prepared, prepare
from reloom.data.sources import Locations
from reloom.data.templates import Template
from reloom.errors import UserError
from reloom.parallel import hosts
from reloom.store.run_folder import TRAINING_DATA, VALIDATION_DATA, RunFolder

logger = logging.getLogger(__name__)


def locations_for(draft: Draft, folder: RunFolder | None) -> Locations:
    """A run that goes on keeps the revisions of its URLs and data sets. A new one takes the latest."""
    kept = folder.locations() if folder and draft.saved else Locations()
    return Locations(draft.spec.directory, {**kept.addresses, **draft.addresses}, kept.revisions)


def prepare_run(draft: Draft, folder: RunFolder, locations: Locations, template: Template | None) -> Prepared:
    """`template` is that of the model which goes on training."""
    spec = draft.spec
    is_named = spec.tokenizer.model and draft.chosen.find("tokenizer.model")  # It is read again, to compare.
    tokenizer = template.tokenizer if template and not is_named else None
    shares_tokenizer = folder.is_remote and not folder.has_checkpoints()  # There, each host has a cache of its own.
    if shares_tokenizer and not hosts.is_chief():
        tokenizer = folder.read_tokenizer()
    data = prepare(spec.data, spec.tokenizer, folder.cache_dir, tokenizer, template, locations=locations)
    if shares_tokenizer:
        folder.write_tokenizer(data.tokenizer)
    return data


def validation_data(folder: RunFolder, template: Template, reading: Mapping[str, Any], scratch: Path) -> Data:
    """What the run validated on. `reading` holds other values for fields of `DataOptions`."""
    spec, record = folder.read_spec(), folder.read_record()
    if spec is None or record is None:
        raise UserError(f"{folder.path} no longer holds a run. Give -val the files to score.")
    options = dataclasses.replace(spec.data, **reading)
    cache = prepare(
        options, TokenizerOptions(), scratch, template.tokenizer, template, locations=folder.locations()
    ).val
    if (was := record.data[VALIDATION_DATA]) != (now := _described(cache)):
        problem = f"this is no longer what the run validated on (was {was}, is now {now})"
        if record.has_older_readers:
            logger.warning(f"{problem}, and it may have trained on some. This release reads otherwise: give -val.")
        elif options.val:
            logger.warning(f"{problem}, so the scores cannot be compared with the run's own.")
        else:
            raise UserError(f"{problem}, and it may have trained on this. Put its files back, or give -val.")
    return cache


def data_facts(data: Prepared) -> dict[str, str]:
    return {
        "tokenizer": f"{data.tokenizer.vocab_size:,} pieces ({data.tokenizer.fingerprint[:12]})",
        TRAINING_DATA: _described(data.train),
        VALIDATION_DATA: _described(data.val),
    }


def _described(cache: Data) -> str:
    shares = cache.shares if isinstance(cache, MixedCache) else ()
    mixed = f", with weights {' '.join(f'{float(share):.4g}' for share in shares)}" * bool(shares)
    return f"{len(cache):,} examples, {cache.n_tokens:,} tokens{mixed} ({cache.fingerprint[:12]})"
