"""A run's data: prepared as its settings say, and described so that it can be compared with what it trained on."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reloom.config import layering, statements
from reloom.config.layering import Draft, Given
from reloom.config.statements import Config
from reloom.data.corpus import find_parts
from reloom.data.download import is_url
from reloom.data.hub import PREFIX as HUB_PREFIX
from reloom.data.labels import choices_of, count_answers
from reloom.data.mixture import Data, MixedCache
from reloom.data.notes import Notes
from reloom.data.options import TokenizerOptions
from reloom.data.prepare import Prepared, prepare
from reloom.data.sources import TFDS_PREFIX, Locations
from reloom.data.templates import Template
from reloom.errors import UserError
from reloom.parallel import hosts
from reloom.resources import PRESETS
from reloom.store.run_folder import TRAINING_DATA, VALIDATION_DATA, RunFolder

logger = logging.getLogger(__name__)

_LABELS = "labels"
_EPOCHS, _FEWEST_STEPS, _MANY_STEPS = 12, 150, 3000  # A large file gets fewer epochs, and at least one.


def locations_for(draft: Draft, folder: RunFolder | None) -> Locations:
    """A run that goes on keeps the revisions of its URLs and data sets. A new one takes the latest."""
    kept = folder.locations() if folder and draft.saved else Locations()
    return Locations(draft.spec.directory, {**kept.addresses, **draft.addresses}, kept.revisions)


def suited_to_labels(draft: Draft, given: Given, locations: Locations, may_fetch: bool = True) -> Draft:
    """A new run on labels takes their preset in place of the default config. Its steps then follow the data's size."""
    if draft.saved or not (layering.leaves_the_model_open(given) or _LABELS in (draft.spec.presets or ())):
        return draft
    counts = []
    with contextlib.suppress(UserError):  # Preparing the data will say what is wrong with it.
        if may_fetch or not any(is_url(x) or x.startswith((HUB_PREFIX, TFDS_PREFIX)) for x in draft.spec.data_names):
            parts, _ = find_parts(draft.spec.data, locations)
            counts = [count_answers(part.corpus.read(Notes(), "Reading")) for part in parts]
    if not (choices := choices_of(counts)):
        return draft
    if given.file is None:
        logger.info(f"Using the preset {_LABELS}, for {len(choices):,} labels, unless you give another -config.")
        draft = layering.draft(given._replace(file=statements.read(PRESETS / f"{_LABELS}.gin")))
    spec, length = draft.spec, draft.spec.settings.find("run.steps")
    if not length or length.via != _LABELS:
        return draft
    epoch = sum(part.size for part in counts) / (spec.run.batch_size * spec.data.max_length)
    steps = math.ceil(max(min(_EPOCHS * epoch, _MANY_STEPS), epoch, _FEWEST_STEPS))
    fitted = dataclasses.replace(length, value=steps)
    return draft._replace(spec=spec.with_settings((spec.settings + Config(bindings=(fitted,))).last_of_each()))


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
