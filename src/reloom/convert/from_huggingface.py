"""Moved to `formats`."""

from reloom.formats.importing import Outline as Outline
