"""One config from the gin file, `-gin` and the other flags. The last wins."""

import dataclasses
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


def _own_file() -> Path | None:
    """./config.gin, unless it is the packaged one, as it is in a clone."""
    is_own = LOCAL_CONFIG.is_file() and LOCAL_CONFIG.read_bytes() != resources.DEFAULT_CONFIG.read_bytes()
    return LOCAL_CONFIG if is_own else None


def load_config(
    file_or_preset: str | Path | None, bindings: Sequence[str] = (), flags: dict[str, Any] | None = None
) -> Config:
    """`flags` maps gin keys, such as 'run.steps', to the values that flags gave them."""
    overrides = Config()
    for binding in bindings:
        overrides += statements.parse(binding, f"-gin {binding!r}")
    overrides += statements.bound(flags or {}, "the command line")
    file = file_or_preset or _own_file()
    if not file and overrides.find("run.init_from"):  # The default config's rate would wreck a trained model.
        return dataclasses.replace(for_training(statements.expand_macros(overrides)), awaits_preset=True)
    file = file or (LOCAL_CONFIG if LOCAL_CONFIG.is_file() else resources.DEFAULT_CONFIG)
    return for_training(statements.expand_macros(statements.read(file) + overrides))


def fitted_preset(name: str, longest: int) -> Config:
    """Without its length, if a model of `longest` positions could not take that."""
    preset = statements.read(resources.PRESETS / f"{name}.gin")
    is_too_long = preset.values_of("data").get("max_length", 0) > longest
    return preset.where(lambda binding: binding.key != "data.max_length") if is_too_long else preset


def with_preset(config: Config, name: str, longest: int) -> Config:
    """`config` over a fine-tuning preset, for a model of `longest` positions."""
    logger.info(f"Using the preset {name}. To use config.gin or another file, give it as -config.")
    preset = fitted_preset(name, longest)
    if config.find("run.steps"):
        preset = preset.where(lambda binding: binding.key != "run.epochs")
    return preset + config
