"""Where the default config, the presets and the sample data lie, in a wheel or in a clone."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE / "packaged" if (_PACKAGE / "packaged").is_dir() else _PACKAGE.parents[1]

DEFAULT_CONFIG = ROOT / "config.gin"
PRESETS = ROOT / "configs"
SAMPLE_TRAIN = "data/context-train.txt"
SAMPLE_VAL = "data/context-val.txt"


def user_cache() -> Path:
    """The folder for what runs share and can make again: downloads and compiled programs."""
    if chosen := os.environ.get("RELOOM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reloom"
