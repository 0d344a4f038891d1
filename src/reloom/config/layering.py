"""One config from the gin file, `-gin` and the other flags. The last wins."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reloom import resources
from reloom.config import statements
from reloom.config.legacy import for_training
from reloom.config.statements import Config

logger = logging.getLogger(__name__)

LOCAL_CONFIG = Path("config.gin")


def default_file(fine_tuning: bool) -> Path:
    """./config.gin, else the packaged one, which in a clone is that file. Its rate would wreck a trained model."""
    if LOCAL_CONFIG.is_file() and LOCAL_CONFIG.read_bytes() != resources.DEFAULT_CONFIG.read_bytes():
        return LOCAL_CONFIG
    if fine_tuning:
        logger.info("Using the preset finetune. To use config.gin or another file, give it as -config.")
        return resources.PRESETS / "finetune.gin"
    return LOCAL_CONFIG if LOCAL_CONFIG.is_file() else resources.DEFAULT_CONFIG


def load_config(
    file_or_preset: str | Path | None, bindings: Sequence[str] = (), flags: dict[str, Any] | None = None
) -> Config:
    """`flags` maps gin keys, such as 'run.steps', to the values that flags gave them."""
    overrides = Config()
    for binding in bindings:
        overrides += statements.parse(binding, f"-gin {binding!r}")
    overrides += statements.bound(flags or {}, "the command line")
    file = file_or_preset or default_file(fine_tuning=overrides.find("run.init_from") is not None)
    return for_training(statements.expand_macros(statements.read(file) + overrides))
