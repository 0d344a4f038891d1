"""The earlier name of generation/generator.py, until the last tests have switched."""

import sys

from reloom.generation import generator

generator.Model = generator.Generator  # type: ignore[attr-defined]
sys.modules[__name__] = generator
