"""Decides, from the flags and the environment, which devices and which other hosts this run has."""

import os
from typing import Any

import jax

from reloom import compile_cache
from reloom.errors import UserError
from reloom.parallel import cluster
from reloom.parallel import tpu as tpus
from reloom.parallel.cluster import Address


def start(tpu: str | None, coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Call it once, before anything uses a JAX device."""
    _check_flags(tpu, coordinator, processes, process_id)
    address = None if coordinator is None else Address.parse(coordinator, "-coordinator")
    if tpu is not None and tpu.startswith("grpc://"):
        tpus.start_on_pathways(Address.parse(tpu.removeprefix("grpc://"), "-tpu grpc://"))
    elif tpu is not None:
        address = Address.parse(tpu, "-tpu", tpus.COORDINATOR_PORT)
        tpus.require_chips()
        tpus.start_on_chips(address, processes, process_id)
    elif address and processes is not None and process_id is not None:
        if processes > 1:
            _join(address, processes, process_id)
    elif tpus.is_default_backend():  # The workers of a slice share their chips whether asked to or not.
        tpus.start_on_chips(address, None, None)
    elif (launcher := _launcher()) and launcher.get_process_count() > 1:
        # JAX reads that variable only if it is given no device.
        device = None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else launcher.get_local_process_id()
        _join(address or _coordinator_of(launcher), launcher.get_process_count(), launcher.get_process_id(), device)
    elif address:
        raise UserError(
            "-coordinator needs -processes and -process_id too, unless Slurm or Open MPI starts several processes."
        )


def _join(coordinator: Address, processes: int, process_id: int, local_device: int | None = None) -> None:
    cluster.join(coordinator, processes, process_id, local_device)
    # Only process 0 writes the cache. On GPUs, hosts that compile wait for the autotuning of one that does not.
    if compile_cache.is_in_own_folder() and jax.default_backend() == "gpu":
        jax.config.update("jax_enable_compilation_cache", False)


def _launcher() -> Any:
    """Open MPI comes first: under `mpirun` in a Slurm job, Slurm's variables describe only its daemons."""
    if not {"OMPI_COMM_WORLD_SIZE", "SLURM_JOB_ID"} & os.environ.keys():
        return None
    from reloom.compat.jax_clusters import OPEN_MPI, SLURM

    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return OPEN_MPI
    return SLURM if SLURM.is_env_present() else None


def _coordinator_of(launcher: Any) -> Address:
    if not launcher.is_env_present():  # JAX takes the address from a variable that Open MPI 5 no longer sets.
        raise UserError("this Open MPI does not say where rank 0 runs. Give its address with -coordinator HOST:PORT.")
    return Address.parse(launcher.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT")), "-coordinator")


def _check_flags(tpu: str | None, coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if tpu is not None and coordinator is not None:
        raise UserError("-tpu already names the coordinator. Leave out -coordinator.")
    if processes is None and process_id is None:
        return
    if tpu is not None and tpu.startswith("grpc://"):
        raise UserError("with -tpu grpc://..., one process drives all the chips. Leave out -processes and -process_id.")
    if processes is None or process_id is None or (tpu is None and coordinator is None):
        raise UserError("give -coordinator (or -tpu), -processes and -process_id together.")
    if processes < 1:
        raise UserError(f"-processes must be at least 1, not {processes}.")
    if not 0 <= process_id < processes:
        raise UserError(
            f"with -processes {processes}, -process_id must be from 0 to {processes - 1}, not {process_id}."
        )
