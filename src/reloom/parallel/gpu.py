"""Starts JAX on this machine's NVIDIA GPU, or says why it cannot. Left alone, JAX would go on with the CPU."""

import contextlib
import logging
import os
from collections.abc import Iterator
from importlib.metadata import entry_points

import jax

from reloom.environment import has_nvidia_gpu
from reloom.errors import UserError


def start_gpu(preallocate: bool = True) -> None:
    """Unless it may `preallocate` three quarters of the memory, JAX takes what it needs, and so fits beside a run."""
    chosen = jax.config.values["jax_platforms"]
    if not has_nvidia_gpu() or (chosen and not {"cuda", "gpu"} & set(chosen.split(","))):
        return
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # The usual way to ask for the CPU.
        jax.config.update("jax_platforms", "cpu")
        return
    if not preallocate:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with _complaints() as said:
        try:
            jax.devices("cuda")
        except RuntimeError as error:
            raise UserError(
                f"this machine has an NVIDIA GPU, but JAX cannot use it. {_cause([*said, str(error)])}\n"
                "To use the CPU on purpose, set JAX_PLATFORMS=cpu."
            ) from None


def _cause(said: list[str]) -> str:
    plugins = [x.dist for x in entry_points(group="jax_plugins") if x.dist and "cuda" in x.dist.name]
    if not plugins:
        return f"Its CUDA plugin is not installed. Install it with: pip install 'jax[cuda12]=={jax.__version__}'"
    plugin = plugins[0]
    if plugin.version != jax.__version__:
        extra = "cuda13" if "cuda13" in plugin.name else "cuda12"
        return (
            f"JAX is {jax.__version__}, and its plugin {plugin.name} is {plugin.version}. "
            f"Match them with: pip install 'jax[{extra}]=={jax.__version__}'"
        )
    return f"Check the driver and the free memory with nvidia-smi. JAX says: {said[0]}"


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    """JAX only logs the exception of a plugin that fails to start."""
    said: list[str] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info:
                said.append(str(record.exc_info[1]))

    logger, listener = logging.getLogger("jax"), Listener()
    logger.addHandler(listener)
    try:
        yield said
    finally:
        logger.removeHandler(listener)
