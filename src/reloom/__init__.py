"""Train a language model on your own text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reloom.generation.api import load

__all__ = ["__version__", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """`load` brings in JAX and Trax, which `--help` and the data commands must not wait for."""
    if name != "load":
        raise AttributeError(f"module 'reloom' has no attribute {name!r}")
    import importlib

    from reloom.environment import quieten_libraries

    quieten_libraries()
    return importlib.import_module("reloom.generation.api").load
