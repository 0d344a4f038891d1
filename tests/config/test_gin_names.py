"""Gin names are public. tests/config/gin_names.txt only ever gains lines."""

from pathlib import Path

from reloom.compat import gin_state
from reloom.config import session
from reloom.config.registry import parameters

RELEASED = set((Path(__file__).parent / "gin_names.txt").read_text().split())


def registered_names():
    session.registered("run", "the test")
    ours = [entry for name, entry in gin_state.configurables().items() if name.startswith("reloom.")]
    return {f"{entry.name}.{name}" for entry in ours for name in parameters(entry.wrapped) if name != "self"}


def test_no_public_name_disappears_and_new_ones_are_listed():
    assert registered_names() == RELEASED


def test_each_name_reaches_reloom_and_not_trax():
    for name in {key.partition(".")[0] for key in RELEASED}:
        assert session.registered(name, "the test").selector == f"reloom.{name}"
