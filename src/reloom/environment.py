"""Settings that libraries read from the environment when they are first imported."""

import os

_QUIET = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",  # TensorFlow computes nothing here, and announces oneDNN when it is on.
    "GRPC_VERBOSITY": "ERROR",
    "GLOG_minloglevel": "2",
}


def quieten_libraries() -> None:
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
