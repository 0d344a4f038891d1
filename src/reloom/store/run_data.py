"""A run's data: prepared as its settings say, and compared with what it trained on."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reloom.config.saved import saved_data_options
from reloom.data.mixture import Data, MixedCache
from reloom.data.options import TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.template import Template
from reloom.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


def described(cache: Data) -> str:
    shares = cache.shares if isinstance(cache, MixedCache) else ()
    mixed = f", with weights {' '.join(f'{float(share):.4g}' for share in shares)}" * bool(shares)
    return f"{len(cache):,} examples, {cache.n_tokens:,} tokens{mixed} ({cache.fingerprint[:12]})"


def validation_data(folder: RunFolder, template: Template, reading: Mapping[str, Any], scratch: Path) -> Data:
    saved, records = saved_data_options(folder.read_config()), folder.cache_dir.with_name("records")

    def found(sources: str | Sequence[str] | None) -> str | Sequence[str] | None:
        if not isinstance(sources, list):
            return sources
        return [str(kept) if (kept := records / Path(name).name).is_file() else name for name in sources]

    options = dataclasses.replace(saved, train=found(saved.train), val=found(saved.val), **reading)
    cache = prepare(
        options, TokenizerOptions(), scratch, template.tokenizer, template, folder.holds_out_groups(), folder.pins()
    ).val
    if (record := folder.read_record()) and (was := record.identity["validation data"]) != described(cache):
        logger.warning(
            f"this is no longer what the run validated on (was {was}, is now {described(cache)}), and the run may "
            "have trained on some of it. Put its files back as they were, or give -val."
        )
    return cache
