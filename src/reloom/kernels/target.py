"""The devices that a program is being traced for. They need not be this machine's."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh

Result = TypeVar("Result")


def traced_for(mesh: Mesh | AbstractMesh, function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, for `jax.jit`. Inside it `jax.sharding.get_abstract_mesh()` and `platform()` describe `mesh`."""

    def on_mesh(*arguments: Any) -> Result:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*arguments)

    return on_mesh


def platform(mesh: Mesh | AbstractMesh | None = None) -> str:
    """'cpu', 'gpu' or 'tpu': that of `mesh`, else of the mesh being traced for, else of this machine."""
    device = (mesh or jax.sharding.get_abstract_mesh()).abstract_mesh.abstract_device
    return device.platform if device else jax.default_backend()
