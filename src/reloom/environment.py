"""Settings that libraries read from the environment when they are first imported."""

import os
import sys

from reloom.resources import user_cache

_QUIET = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",  # TensorFlow computes nothing here, and announces oneDNN when it is on.
    "GRPC_VERBOSITY": "ERROR",
    "GLOG_minloglevel": "2",
}


def quieten_libraries() -> None:
    if "jax" in sys.modules and os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1":  # JAX's default, not the user's choice.
        del os.environ["TF_CPP_MIN_LOG_LEVEL"]
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def prepare_process() -> None:
    """What every command does before it imports JAX."""
    quieten_libraries()
    _keep_compiled_programs()


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, so that a resumed run does not compile again."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(user_cache() / "compiled"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2 * 2**30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
