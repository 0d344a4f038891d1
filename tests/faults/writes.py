"""A kill at any write, without a process to kill: a copy of the files at that moment is what the kill would leave."""

import builtins
import contextlib
import io
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

_CHANGES = ("mkdir", "remove", "rename", "replace", "rmdir", "unlink")


@contextlib.contextmanager
def after_each_write(root, act):
    """Calls `act` whenever Python has changed something under `root`, while no other thread of Python's can.

    A file counts once it is opened, and so while it is still empty. TensorStore's own threads write on meanwhile.
    """
    lock, state = threading.RLock(), threading.local()

    def watched(function, writes=lambda *_, **__: True):
        def call(path, *arguments, **options):
            is_ours = not isinstance(path, int) and Path(os.path.abspath(os.fsdecode(path))).is_relative_to(root)
            is_ours = is_ours or options.get("dir_fd") is not None  # As in `shutil.rmtree`.
            if not is_ours or getattr(state, "is_acting", False) or not writes(*arguments, **options):
                return function(path, *arguments, **options)
            with lock:
                result, state.is_acting = function(path, *arguments, **options), True
                try:
                    act()
                finally:
                    state.is_acting = False
            return result

        return call

    opening = watched(io.open, lambda mode="r", *_, **__: not mode.startswith("r"))
    with (
        mock.patch.multiple(os, **{name: watched(getattr(os, name)) for name in _CHANGES}),
        mock.patch.object(io, "open", opening),
        mock.patch.object(builtins, "open", opening),
    ):
        yield


def copy_over(source, target):
    shutil.rmtree(target, ignore_errors=True)
    with contextlib.suppress(shutil.Error):  # TensorStore renamed a file of its own during the copy.
        shutil.copytree(source, target, symlinks=True)


@contextlib.contextmanager
def killed(root, is_the_moment):
    """Afterwards `root` is as it was after the last write at which `is_the_moment()` held."""
    root, taken = Path(root).absolute(), []
    copy = root.with_name(f"{root.name}-when-killed")

    def act():
        if is_the_moment():
            copy_over(root, copy)
            taken.append(True)

    with after_each_write(root, act):
        yield taken
    if taken:
        for entry in root.iterdir():  # The folder itself may be the working one.
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        for entry in copy.iterdir():
            entry.rename(root / entry.name)
        copy.rmdir()
