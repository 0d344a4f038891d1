"""Decides, from the flags and the environment, which devices and which other hosts this run has."""

import contextlib
import importlib
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from reloom import compile_cache
from reloom.errors import RunError, UserError
from reloom.parallel import cluster
from reloom.parallel.cluster import Address
from reloom.parallel.gpu import start_gpu

logger = logging.getLogger(__name__)

_COORDINATOR_PORT = 8482  # JAX's own choice on TPUs.
_MULTISLICE_VARIABLES = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")


class _Rank(NamedTuple):
    processes: int
    process_id: int
    on_host: int


def start(tpu: str | None, coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Call it once, before anything uses a JAX device."""
    _check_flags(tpu, coordinator, processes, process_id)
    address = None if coordinator is None else Address.parse(coordinator, "-coordinator")
    if tpu is not None and tpu.startswith("grpc://"):
        _start_on_pathways(Address.parse(tpu.removeprefix("grpc://"), "-tpu grpc://"))
    elif tpu is not None:
        address = Address.parse(tpu, "-tpu", _COORDINATOR_PORT)
        _require_chips()
        _start_on_chips(address, processes, process_id)
    elif address and processes is not None and process_id is not None:
        if processes > 1:
            _join(address, processes, process_id)
    elif _is_tpu_by_default():  # The workers of a slice share their chips whether asked to or not.
        _start_on_chips(address, None, None)
    elif (rank := _launched_rank()) and rank.processes > 1:
        # JAX reads that variable only if it is given no device.
        device = None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else rank.on_host
        _join(address or _launchers_coordinator(), rank.processes, rank.process_id, device)
    elif address:
        raise UserError(
            "-coordinator needs -processes and -process_id too, unless Slurm or Open MPI starts several processes."
        )
    start_gpu()


def start_for_inference() -> None:
    """For work on one host, before it uses a device."""
    _use_cpu_on_a_slice()
    start_gpu(preallocate=False)


def _use_cpu_on_a_slice() -> None:
    """A slice's chips start only once every worker asks for them."""
    if not _is_tpu_by_default() or _jax_internals().has_chosen_devices() or jax.distributed.is_initialized():
        return
    if "1,1,1" in (os.environ.get("TPU_PROCESS_BOUNDS"), os.environ.get("TPU_HOST_BOUNDS")):  # Told to start alone.
        return
    with contextlib.suppress(OSError, RuntimeError, ValueError), _metadata_only_if_allowed():  # Then libtpu decides.
        if _slice_of_several_workers():
            jax.config.update("jax_platforms", "cpu")
            logger.warning("using the CPU: this is one worker of a TPU slice, whose chips start only all together.")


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


def _join(coordinator: Address, processes: int, process_id: int, local_device: int | None = None) -> None:
    cluster.join(coordinator, processes, process_id, local_device)
    start_gpu()
    # Only process 0 writes the cache. On GPUs, hosts that compile wait for the autotuning of one that does not.
    if compile_cache.is_in_own_folder() and jax.default_backend() == "gpu":
        jax.config.update("jax_enable_compilation_cache", False)


def _launched_rank() -> _Rank | None:
    """Open MPI comes first: under `mpirun` in a Slurm job, Slurm's variables describe only its daemons."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:  # Newer JAX would need mpi4py to tell these.
        return _Rank(*(int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("SIZE", "RANK", "LOCAL_RANK")))
    if "SLURM_JOB_ID" in os.environ and (slurm := _jax_internals().SLURM).is_env_present():
        return _Rank(slurm.get_process_count(), slurm.get_process_id(), slurm.get_local_process_id())
    return None


def _launchers_coordinator() -> Address:
    is_open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ
    if is_open_mpi and "OMPI_MCA_orte_hnp_uri" not in os.environ:  # Open MPI 5 no longer sets it.
        raise UserError("this Open MPI does not say where rank 0 runs. Give its address with -coordinator HOST:PORT.")
    launcher = _jax_internals().OPEN_MPI if is_open_mpi else _jax_internals().SLURM
    return Address.parse(launcher.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT")), "-coordinator")


def _require_chips() -> None:
    """Looks only at this machine's PCI devices and installed packages, so that it connects to nothing."""
    chips = _jax_internals().count_tpu_chips()
    if not chips:
        command = shlex.quote(shlex.join(["reloom", "train", *_train_arguments()]))
        raise UserError(
            "-tpu was given, but this machine has no TPU. The command runs on the TPU's own workers: "
            "install Reloom there with its extra (pip install '.[tpu]'), then start it on all of them with\n"
            f"  gcloud compute tpus tpu-vm ssh TPU_NAME --zone=ZONE --worker=all --command={command}\n"
            "To drive remote TPUs through Pathways, use -tpu grpc://HOST:PORT. To train here, leave out -tpu."
        )
    if not _jax_internals().has_tpu_runtime():
        raise UserError(
            f"this machine has {chips} TPU chips, but not their runtime, libtpu. "
            f"Install it with: pip install 'jax[tpu]=={jax.__version__}'"
        )


def _train_arguments() -> list[str]:
    arguments = sys.argv[1:]
    return arguments[1:] if arguments[:1] == ["train"] else arguments


def _is_tpu_by_default() -> bool:
    return (jax.config.values["jax_platforms"] or "").startswith("tpu") and _jax_internals().is_tpu_vm()


def _start_on_chips(coordinator: Address | None, processes: int | None, process_id: int | None) -> None:
    # With platforms named, JAX raises when one of them fails instead of trying the next.
    jax.config.update("jax_platforms", "tpu,cpu")
    if processes is None or process_id is None:
        coordinator, processes, process_id = _find_place_in_slice(coordinator)
    if coordinator and processes > 1:
        cluster.join(coordinator, processes, process_id)
    try:
        jax.devices()
    except RuntimeError as error:
        raise UserError(f"the TPU did not start. Check that no other process is using it. JAX says: {error}") from None


def _find_place_in_slice(coordinator: Address | None) -> tuple[Address | None, int, int]:
    """Asks what `jax.distributed.initialize` asks, beforehand, so that a lone VM needs no coordinator."""
    try:
        with _metadata_only_if_allowed():
            if platform := _slice_of_several_workers():
                if coordinator is None:
                    found = platform.get_coordinator_address(cluster.connect_seconds(), None)
                    coordinator = Address.parse(found, "-tpu")
                return coordinator, platform.get_process_count(), platform.get_process_id()
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"cannot find this worker's place in the TPU slice ({error}). Give -tpu with -processes and -process_id."
        ) from None
    return None, 1, 0


def _slice_of_several_workers() -> Any:
    platforms = _jax_internals().TPU_PLATFORMS
    return next((found for found in platforms if found.is_env_present() and found.get_process_count() > 1), None)


@contextlib.contextmanager
def _metadata_only_if_allowed() -> Iterator[None]:
    """Despite TPU_SKIP_MDS_QUERY, JAX asks the metadata server for each of these that is unset, but not if empty."""
    unset = [name for name in _MULTISLICE_VARIABLES if "TPU_SKIP_MDS_QUERY" in os.environ and name not in os.environ]
    os.environ.update(dict.fromkeys(unset, ""))
    try:
        yield
    finally:  # libtpu reads them too.
        for name in unset:
            del os.environ[name]


def _start_on_pathways(proxy: Address) -> None:
    if os.environ.get("ENABLE_PATHWAYS_PERSISTENCE") == "1":
        raise UserError(
            "with ENABLE_PATHWAYS_PERSISTENCE=1, Pathways would write checkpoints in a layout that Reloom cannot "
            "read back. Unset it."
        )
    try:
        pathways = importlib.import_module("pathwaysutils")
    except ImportError:
        raise UserError(
            "-tpu grpc://... needs the Pathways client. Install it with: pip install pathwaysutils"
        ) from None
    jax.config.update("jax_platforms", "proxy")
    jax.config.update("jax_backend_target", f"grpc://{proxy}")
    pathways.initialize()
    patience = cluster.connect_seconds()
    remedy = "Check that the proxy server runs at that address."
    with cluster.deadline(patience, f"the Pathways proxy at {proxy} did not answer within {patience} s. {remedy}"):
        try:
            jax.devices()
        except RuntimeError as error:
            raise RunError(f"cannot use the Pathways proxy at {proxy}. {remedy} JAX says: {error}") from None


def _jax_internals() -> Any:
    """Imported late, so that a change in JAX's internals cannot break a run that has no TPU and no launcher."""
    return importlib.import_module("reloom.compat.jax_clusters")
