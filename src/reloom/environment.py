"""The process: its memory, its allocator, and the settings that libraries read when they are first imported."""

import contextlib
import ctypes
import functools
import logging
import os
import platform
import sys
import warnings
from pathlib import Path
from typing import Any

from reloom.compile_cache import keep_compiled_programs
from reloom.errors import UserError

_QUIET = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",  # TensorFlow computes nothing here, and announces oneDNN when it is on.
    "GRPC_VERBOSITY": "ERROR",
    "GLOG_minloglevel": "2",
}
_DEVICES, _WSL_DRIVER = Path("/dev"), Path("/usr/lib/wsl/lib/libcuda.so.1")
_HUGE_PAGE_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_HUGE_PAGE_TUNABLE = "glibc.malloc.hugetlb"
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def has_nvidia_gpu() -> bool:
    """Under WSL2 a GPU has no device file of its own, but its driver's library is mounted."""
    return any(_DEVICES.glob("nvidia[0-9]*")) or _WSL_DRIVER.exists()


def quieten_libraries() -> None:
    if "jax" in sys.modules and os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1":  # JAX's default, not the user's choice.
        del os.environ["TF_CPP_MIN_LOG_LEVEL"]
    if has_nvidia_gpu():  # XLA's errors say why a GPU failed.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


@functools.cache
def load_tensorflow() -> Any:
    """Imports it quietly, and keeps it off the GPUs, whose memory belongs to JAX."""
    quieten_libraries()
    with warnings.catch_warnings(action="ignore"):
        import tensorflow
    with contextlib.suppress(RuntimeError):  # The caller has already put TensorFlow to work.
        tensorflow.config.set_visible_devices([], "GPU")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    return tensorflow


def restart_with_huge_pages() -> None:
    """Replaces this process with the same command, whose `malloc` asks Linux for huge pages.

    On a CPU, XLA maps a step's scratch memory afresh each step, and faulting it in 4 KB at a time can take a third
    of the step. glibc reads the setting only as a process starts.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if _HUGE_PAGE_TUNABLE in tunables or sys.gettrace() or sys.getprofile():  # A debugger would lose the process.
        return
    with contextlib.suppress(OSError):  # Not Linux, or it may not start a program: go on as it is.
        if "[madvise]" in _HUGE_PAGE_POLICY.read_text():  # The other policies give them to all, or to none.
            environment = {**os.environ, "GLIBC_TUNABLES": f"{tunables}:{_HUGE_PAGE_TUNABLE}=1".lstrip(":")}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def return_large_blocks() -> None:
    """Stops glibc from keeping freed blocks of several megabytes, between which a server's heaps would fragment."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # From malloc.h. Once set, neither grows with the largest block freed.
        set_option = ctypes.CDLL(None).mallopt
        set_option(mmap_threshold, 2 * 2**20)
        set_option(trim_threshold, 4 * 2**20)


def release_freed_memory() -> None:
    """Gives back what glibc's heaps hold unused. Compiling leaves hundreds of megabytes there."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def memory_bytes() -> int:
    """In a container, psutil reports the memory of the machine around it."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(path.read_text()))
    return min(limits) + psutil.swap_memory().total


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Call it before allocating: the system kills a process that is too large without a word."""
    if needed > (total := memory_bytes()):
        sizes = f"{what} needs {needed / 1e9:,.1f} GB, and this machine has {total / 1e9:,.1f}"
        raise UserError(f"out of memory: {sizes}. {remedy}")


def prepare_process() -> None:
    """What every command does before it imports JAX."""
    quieten_libraries()
    keep_compiled_programs()
