"""Gin names are public. tests/config/gin_names.txt only ever gains lines."""

import re
from pathlib import Path

from gin import config as gin_state

import reloom.config.session  # noqa: F401
from reloom import resources
from reloom.registry import parameters

RELEASED = set((Path(__file__).parent / "gin_names.txt").read_text().split())


def registered_names():
    ours = [entry for name, entry in gin_state._REGISTRY.items() if name.startswith("reloom.")]
    return {f"{entry.name}.{name}" for entry in ours for name in parameters(entry.wrapped) if name != "self"}


def test_no_public_name_disappears_and_new_ones_are_listed():
    assert registered_names() == RELEASED


def test_no_name_collides_with_one_of_trax():
    for name in {key.partition(".")[0] for key in RELEASED}:
        assert gin_state._REGISTRY.matching_selectors(name) == [f"reloom.{name}"]


def test_the_reference_mentions_every_name():
    words = set(re.findall(r"\w+", (resources.ROOT / "docs" / "gin.md").read_text(encoding="utf-8")))
    assert {part for key in RELEASED for part in key.split(".")} <= words
