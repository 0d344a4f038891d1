"""Joins JAX's distributed runtime, and ends this process with one message when the others are out of reach."""

import atexit
import contextlib
import ctypes
import dataclasses
import ipaddress
import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import NoReturn

import jax

from reloom.errors import UserError
from reloom.parallel import hosts

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 120
PEER_SECONDS = 60
_BROKEN_CONNECTION = re.compile(r"gloo|nccl|coordination service|UNAVAILABLE:", re.IGNORECASE)
_RESUME = "The last checkpoint is intact: run the command again on every host."
_giving_up = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, flag: str, default_port: int | None = None) -> "Address":
        match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::([0-9]+))?", text)
        port = int(match[2] or default_port or 0) if match else 0
        if not match or not 0 < port < 65536:
            form = "HOST or HOST:PORT" if default_port else "HOST:PORT"
            raise UserError(f"{flag} takes {form}, with a port from 1 to 65535, not {text!r}.")
        return cls(match[1], port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def join(coordinator: Address, processes: int, process_id: int, local_device: int | None = None) -> None:
    """Returns when all the processes have met at the coordinator, which process 0 runs."""
    patience, peer_seconds = connect_seconds(), _seconds("RELOOM_PEER_TIMEOUT", PEER_SECONDS)
    if process_id == 0:
        _require_free_port(coordinator)
    if coordinator.is_loopback:
        _keep_collectives_on_loopback(coordinator)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the training loop.
    silence = (
        f"the {processes} processes did not all meet at the coordinator {coordinator} within {patience} s. "
        "Start the command on every host, with the address of process 0 and a port that the others can reach. "
        "RELOOM_CONNECT_TIMEOUT sets the wait."
    )
    logger.info(f"Process {process_id} of {processes}: meeting the others at {coordinator}, for up to {patience} s.")
    with deadline(patience, silence):
        jax.distributed.initialize(
            str(coordinator),
            processes,
            process_id,
            local_device_ids=None if local_device is None else [local_device],
            cluster_detection_method="deactivate",
            initialization_timeout=2 * patience + 10,
            heartbeat_timeout_seconds=peer_seconds,
            coordinator_bind_address=str(coordinator) if coordinator.is_loopback else None,
        )
    _reserve_standard_output()
    sys.excepthook = _leave_at_once
    ctypes.CDLL(None).signal(signal.SIGABRT, _leave_on_abort)
    atexit.register(hosts.announce_departure)


def connect_seconds() -> int:
    return _seconds("RELOOM_CONNECT_TIMEOUT", CONNECT_SECONDS)


@contextlib.contextmanager
def deadline(seconds: int, message: str) -> Iterator[None]:
    """Ends the process if the block, which waits in native code where no exception can reach it, takes too long."""
    timer = threading.Timer(seconds, _give_up, [message])
    timer.daemon = True
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL))
        timer.start()
        stack.callback(timer.cancel)
        yield


def _seconds(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal() or int(text) < 1:
        raise UserError(f"{variable} must be a whole number of seconds, at least 1, not {text!r}.")
    return int(text)


def _require_free_port(coordinator: Address) -> None:
    """gRPC shares a port with another run's coordinator without a word, and crashes on any other listener."""
    host = coordinator.host.strip("[]") if coordinator.is_loopback else ""
    try:
        socket.create_server(
            (host, coordinator.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise UserError(
            f"the coordinator cannot listen on {coordinator}: {os.strerror(error.errno or 0)}. "
            "Stop the run that uses the port, or choose another."
        ) from None


def _keep_collectives_on_loopback(coordinator: Address) -> None:
    """Left alone, CPU collectives listen on the machine's public name, which a laptop may not even resolve."""
    from reloom.compat import jax_clusters

    jax_clusters.bind_cpu_collectives(coordinator.host.strip("[]"))


def _reserve_standard_output() -> None:
    """Gloo announces each connection there, which would spoil -json. From now on only Python can write to it."""
    original = sys.__stdout__
    if original is None or original.buffer is not getattr(sys.stdout, "buffer", None):
        return
    original.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=original.encoding, errors=original.errors)
    with open(os.devnull, "w") as nowhere:
        os.dup2(2 if "NCCL_DEBUG" in os.environ else nowhere.fileno(), 1)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _leave_on_abort(_signal: int) -> None:
    """JAX answers missed heartbeats with `abort`, which ends the process before a Python handler would run."""
    _give_up(f"JAX stopped, as it does when another host of this run was lost; its report is above. {_RESUME}")


def _leave_at_once(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and _BROKEN_CONNECTION.search(str(error)):
        # The same words come with a wrong network interface or driver, which only the error itself can tell.
        _give_up(f"another host of this run was lost, or cannot be reached. {_RESUME} JAX says: {error}")
    sys.__excepthook__(kind, error, traceback)
    _give_up(f"this host failed. {_RESUME}")


def _give_up(message: str) -> NoReturn:
    """Skips Python's orderly exit, in which JAX would wait for hosts that are not coming."""
    _giving_up.acquire()  # Several threads may notice at once, and one message is enough.
    try:
        logger.error(message)
    finally:
        os._exit(1)
