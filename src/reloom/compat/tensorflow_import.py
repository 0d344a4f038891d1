"""Imports TensorFlow quietly, without Keras, and keeps it off the accelerators."""

import contextlib
import functools
import importlib
import logging
import sys
import threading
import warnings
from typing import Any

from reloom.compat.deferred import Deferred, sparing_the_collector
from reloom.environment import quieten_libraries

_KERAS = "keras.src.optimizers"  # TensorFlow imports it at once and never calls it, for a third of its time.
_loading = threading.RLock()


def load_tensorflow() -> Any:
    with _loading:
        return _load_once()


@functools.cache
def _load_once() -> Any:
    quieten_libraries()
    if "keras" not in sys.modules:
        sys.modules[_KERAS] = Deferred(_KERAS, _load_keras)
    try:
        with warnings.catch_warnings(action="ignore"), sparing_the_collector():
            import tensorflow
    finally:
        _withdraw_keras()
    with contextlib.suppress(RuntimeError):  # The caller has already put TensorFlow to work.
        tensorflow.config.set_visible_devices([], "GPU")  # The accelerators' memory belongs to JAX.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    return tensorflow


def _load_keras(name: str) -> Any:
    _withdraw_keras()
    return importlib.import_module(name)


def _withdraw_keras() -> None:
    if isinstance(sys.modules.get(_KERAS), Deferred):
        del sys.modules[_KERAS]
