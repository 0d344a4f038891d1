"""One save through Orbax's `CheckpointManager`, which goes on in the background."""

import contextlib
import sys
import threading
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from reloom.atomic import flush, flush_tree
from reloom.errors import ReloomError, RunError
from reloom.parallel import hosts
from reloom.store import files, steps
from reloom.store.items import ARRAYS_ITEM, ManifestHandler, ManifestSave, arrays_handler, first_cause
from reloom.store.manifest import MANIFEST_ITEM, Manifest

_TIMEOUT_SECONDS = 24 * 3600  # Slow storage is no failure, and a lost host ends the run sooner by other means.


class Save:
    """All hosts make it. From then on the arrays may be donated, and `wait` tells how it ended.

    Each save has its own manager, which therefore sees the folder as it is after a failure or a fall-back.
    """

    def __init__(
        self,
        root: epath.Path,
        manifest: Manifest,
        arrays: Mapping[str, Any],
        may_commit: Callable[[], None],
        after_commit: Callable[[], None],
    ) -> None:
        self._root, self._step, self._may_commit, self._after_commit = root, manifest.step, may_commit, after_commit
        self._failure: BaseException | None = None
        try:
            name = hosts.from_chief(self._make_way)
            self._meeting, self._starter = hosts.Meeting(name), threading.current_thread()
            manager = self._manager(name)
            items = {
                ARRAYS_ITEM: ocp.args.PyTreeSave({name: array for name, array in arrays.items() if array.size}),
                MANIFEST_ITEM: ManifestSave(manifest, arrays),
            }
            manager.save(self._step, args=ocp.args.Composite(**items), force=True)
        except Exception as error:
            self._sweep()
            raise self._explained(error) from error
        self._finisher = threading.Thread(target=self._finish, args=[manager], name="reloom-save")
        self._finisher.start()

    def wait(self) -> None:
        self._finisher.join()
        if self._failure:
            raise self._explained(self._failure) from self._failure

    def _make_way(self) -> str:
        """Returns a name for this save."""
        self._may_commit()
        self._root.mkdir(parents=True, exist_ok=True)
        steps.sweep(self._root)
        return uuid.uuid4().hex

    def _manager(self, name: str) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(
            create=False,
            lightweight_initialize=True,
            save_root_metadata=False,
            async_options=ocp.AsyncOptions(
                _TIMEOUT_SECONDS,
                barrier_sync_fn=self._meet,
                post_finalization_callback=self._before_commit,
                create_directories_asynchronously=False,
            ),
            # Naming the hosts makes Orbax meet through the coordinator, and not by collectives among a step's own.
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                active_processes=set(range(hosts.host_count())), barrier_sync_key_prefix=name
            ),
        )
        handlers = {ARRAYS_ITEM: arrays_handler(), MANIFEST_ITEM: ManifestHandler()}
        return ocp.CheckpointManager(files.plain_alias(self._root), options=options, item_handlers=handlers)

    def _meet(self, *, key: str, timeout_ms: int) -> None:
        """In place of Orbax's barrier, at which the others would wait on for a host whose writing has failed.

        That host skips to the barrier in Orbax's `finally`, where its error is still in flight.
        """
        error = None if threading.current_thread() is self._starter else sys.exception()
        self._meeting.attend(str(self._explained(error)) if error else None)

    def _before_commit(self) -> None:
        if self._failure:  # The manager can give up while its writer is still at work.
            raise self._failure
        self._may_commit()
        if not files.is_remote(self._root):
            for draft in Path(self._root).glob(f"{self._step}{steps.DRAFT_SUFFIX}*"):
                flush_tree(draft)

    def _finish(self, manager: ocp.CheckpointManager) -> None:
        try:
            manager.close()
            if not files.is_remote(self._root):
                flush(Path(self._root))  # The new checkpoint must outlast a power cut before an old one's files go.
            if hosts.is_chief():
                self._after_commit()
        except BaseException as error:
            self._failure = error
        self._sweep()

    def _sweep(self) -> None:
        if hosts.is_chief():
            with contextlib.suppress(OSError, RunError):  # The next save tries again.
                self._may_commit()  # Otherwise what is unfinished belongs to the run that took over.
                steps.sweep(self._root)

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, ReloomError | jax.errors.JaxRuntimeError):  # Such as a lost host, which others explain.
            return error
        cause = first_cause(error)  # TensorStore reports a full disk as a ValueError.
        is_full = any(words in cause for words in ("No space left", "quota exceeded", "File too large"))
        return RunError(
            f"could not save step {self._step} in {self._root}: {'the disk is full' if is_full else cause}. "
            f"Earlier checkpoints are intact. {'Free some space' if is_full else 'Fix that'} "
            "and run the same command again."
        )
