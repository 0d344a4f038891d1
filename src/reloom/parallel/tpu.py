"""Starts on the chips of a TPU VM or a slice, or on remote ones through Pathways. Never falls back to the CPU."""

import importlib
import shlex
import sys
from typing import Any

import jax

from reloom.errors import RunError, UserError
from reloom.parallel import cluster
from reloom.parallel.cluster import Address

COORDINATOR_PORT = 8482  # JAX's own choice on TPUs.


def require_chips() -> None:
    """Looks only at this machine's PCI devices and installed packages, so that it connects to nothing."""
    chips = _jax_clusters().count_tpu_chips()
    if not chips:
        command = shlex.quote(shlex.join(["reloom", "train", *_train_arguments()]))
        raise UserError(
            "-tpu was given, but this machine has no TPU. The command runs on the TPU's own workers: "
            "install Reloom there with its extra (pip install '.[tpu]'), then start it on all of them with\n"
            f"  gcloud compute tpus tpu-vm ssh TPU_NAME --zone=ZONE --worker=all --command={command}\n"
            "To drive remote TPUs through Pathways, use -tpu grpc://HOST:PORT. To train here, leave out -tpu."
        )
    if not _jax_clusters().has_tpu_runtime():
        raise UserError(
            f"this machine has {chips} TPU chips, but not their runtime, libtpu. "
            f"Install it with: pip install 'jax[tpu]=={jax.__version__}'"
        )


def is_default_backend() -> bool:
    return (jax.config.values["jax_platforms"] or "").startswith("tpu") and _jax_clusters().is_tpu_vm()


def start_on_chips(coordinator: Address | None, processes: int | None, process_id: int | None) -> None:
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


def start_on_pathways(proxy: Address) -> None:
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


def _find_place_in_slice(coordinator: Address | None) -> tuple[Address | None, int, int]:
    """Asks what `jax.distributed.initialize` asks, beforehand, so that a lone VM needs no coordinator."""
    try:
        for platform in _jax_clusters().TPU_PLATFORMS:
            if platform.is_env_present() and (processes := platform.get_process_count()) > 1:
                if coordinator is None:
                    found = platform.get_coordinator_address(cluster.connect_seconds(), None)
                    coordinator = Address.parse(found, "-tpu")
                return coordinator, processes, platform.get_process_id()
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"cannot find this worker's place in the TPU slice ({error}). Give -tpu with -processes and -process_id."
        ) from None
    return None, 1, 0


def _jax_clusters() -> Any:
    """Imported late, so that a change in JAX's internals cannot break a run that has no TPU."""
    return importlib.import_module("reloom.compat.jax_clusters")


def _train_arguments() -> list[str]:
    arguments = sys.argv[1:]
    return arguments[1:] if arguments[:1] == ["train"] else arguments
