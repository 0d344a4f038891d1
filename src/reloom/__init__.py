"""Train a language model on your own text."""

import importlib
from typing import TYPE_CHECKING, Any

from reloom import errors

if TYPE_CHECKING:
    from reloom.api.model import Model, load
    from reloom.api.sweeping import Sweep, sweep
    from reloom.api.training import Run, train
    from reloom.training.callbacks import Callback, Status
    from reloom.training.trackers import MLflow, WeightsAndBiases

__all__ = [
    "Callback",
    "MLflow",
    "Model",
    "Run",
    "Status",
    "Sweep",
    "WeightsAndBiases",
    "__version__",
    "errors",
    "load",
    "sweep",
    "train",
]
__version__ = "0.1.0"

_HOMES = {
    "Callback": "training.callbacks",
    "Status": "training.callbacks",
    "MLflow": "training.trackers",
    "WeightsAndBiases": "training.trackers",
    "Model": "api.model",
    "load": "api.model",
    "Sweep": "api.sweeping",
    "sweep": "api.sweeping",
    "Run": "api.training",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    """These bring in JAX and Trax, which `--help` and the data commands must not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'reloom' has no attribute {name!r}")
    importlib.import_module("reloom.environment").quieten_libraries()
    return getattr(importlib.import_module(f"reloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
