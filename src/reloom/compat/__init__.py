"""Trax 1.4.1 on today's JAX, and every use of a library's private API, each with its reason and a test.

Import Trax through this package. It then loads in a moment, and TensorFlow loads only if Trax's own data pipeline,
checkpoints or Keras bridge are used.
"""

from reloom.compat.trax_fixes import fix_trax
from reloom.compat.trax_import import import_trax

__all__ = ["tl", "trax"]

trax = import_trax()
tl = trax.layers
fix_trax(trax)
