"""The parts of JAX's start-up that it keeps private. Only a run on a TPU, or of several processes, needs them.

tests/parallel/ exercises each: test_startup.py against mocked machines, and test_clusters.py with real processes.
"""

from typing import Any

from jax._src import cloud_tpu_init, clusters, distributed, hardware_utils, xla_bridge
from jax._src.lib import _jax

# `jax.distributed.initialize` asks these too, but tells nobody the answers, and fails where there is no cluster.
OPEN_MPI = clusters.OmpiCluster
SLURM = clusters.SlurmCluster
TPU_PLATFORMS = (clusters.GkeTpuCluster, clusters.GceTpuCluster)


def coordinator_client() -> Any:
    """Its key-value store carries messages between hosts. The public way, a collective, compiles and soon times out."""
    return distributed.global_state.client


def count_tpu_chips() -> int:
    """Reads the PCI devices. The public way starts the TPU's runtime, which may wait on the network."""
    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def has_tpu_runtime() -> bool:
    return cloud_tpu_init.get_tpu_library_path() is not None


def is_tpu_vm() -> bool:
    return cloud_tpu_init.running_in_cloud_tpu_vm


def has_chosen_devices() -> bool:
    """Every public way to ask would choose them."""
    return xla_bridge.backends_are_initialized()


def bind_cpu_collectives(hostname: str) -> None:
    """No setting chooses the address that they listen on."""

    def make_backend() -> object:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(coordinator_client(), hostname=hostname))

    xla_bridge.register_backend_factory("cpu", make_backend, priority=0, fail_quietly=False)
