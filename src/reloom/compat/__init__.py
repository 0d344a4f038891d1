"""Trax 1.4.1 on today's JAX, and every use of a library's private API, each with its reason and a test.

Import Trax through this package. `trax` then holds the layers and optimizers, which need no TensorFlow. The rest
loads when something first uses it, such as `trax.models` or a plain `import trax`.
"""

from reloom.compat.tensorflow_import import load_tensorflow
from reloom.compat.trax_fixes import fix_trax
from reloom.compat.trax_import import load_core_of_trax, load_rest_of_trax

__all__ = ["load_rest_of_trax", "load_tensorflow", "tl", "trax"]

trax = load_core_of_trax()
tl = trax.layers
fix_trax(trax)
