"""Moved to tests/formats."""

from tests.formats.samples import *  # noqa: F403
