"""The long form of tests/faults/test_any_history.py: many seeded users, each of whom takes many random actions."""

import collections
import contextlib
import sys
import tempfile
import traceback

import tests.conftest  # noqa: F401  The tests' devices and compiler settings.
from benchmarks import harness
from benchmarks.harness import Result
from tests.faults import commands
from tests.faults.user import User

ACTIONS = 30
_COUNTS = ("train", "fine_tune", "export", "reimport", "damage", "leave_a_file", "kills", "refusals", "right reads")


def history(seed: int) -> collections.Counter:
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        commands.prepare()
        user = User(seed, ["-gin", f"run.samples = {int(seed % 4 == 3)}"])  # Samples take time to compile.
        try:
            user.act("train")
            for _ in range(ACTIONS - 1):
                user.act()
        except Exception:
            print(f"Seed {seed}, after {dict(user.tally)}:\n{traceback.format_exc()}", file=sys.stderr)
            user.tally["broken"] += 1
    return user.tally


def measure(quick: bool) -> list[Result]:
    seeds = range(1 if quick else 16)
    tally = sum(map(history, seeds), collections.Counter[str]())
    return [
        Result("histories", len(seeds)),
        *(Result(name.replace("_", " "), tally[name]) for name in (*_COUNTS, "refused reads")),
        Result("histories with a wrong model, a crash or a changed file", tally["broken"], at_most=0),
    ]


if __name__ == "__main__":
    harness.main("histories", measure)
