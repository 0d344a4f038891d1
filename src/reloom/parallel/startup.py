"""Decides, from the flags and the environment, which devices and which other hosts this run has."""

import os
from typing import Any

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
            cluster.join(address, processes, process_id)
    elif tpus.is_default_backend():  # The workers of a slice share their chips whether asked to or not.
        tpus.start_on_chips(address, None, None)
    elif slurm := _slurm_of_several_tasks():
        first_node = slurm.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT"))
        address = address or Address.parse(first_node, "-coordinator")
        cluster.join(address, slurm.get_process_count(), slurm.get_process_id(), slurm.get_local_process_id())
    elif address:
        raise UserError("-coordinator needs -processes and -process_id too, unless Slurm starts several tasks.")


def _slurm_of_several_tasks() -> Any:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    from reloom.compat.jax_clusters import SLURM

    return SLURM if SLURM.is_env_present() and SLURM.get_process_count() > 1 else None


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
