"""A `reloom` command in a process that is forked from one with its imports done, so that it starts at once."""

import os
import sys
from pathlib import Path

from reloom.cli.main import main

# None of them starts JAX's backend, whose threads would not survive a fork.
PRELOADED = ["reloom.training.job", "reloom.store.checkpoints", "tests.store.bucket", __name__]


def run(arguments: list[str], log: Path, bucket: Path) -> None:
    from reloom.store import locks
    from tests.store.bucket import install

    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    install(bucket, setattr)
    locks.EXPIRY_SECONDS = 0.05  # The run that held the lease is known to be dead.
    sys.exit(main(arguments))
