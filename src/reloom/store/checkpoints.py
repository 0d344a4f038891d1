"""A run's checkpoints: saving so that a kill loses none, keeping the newest and the best, and resuming."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from reloom.atomic import flush
from reloom.errors import ReloomError, RunError, UserError
from reloom.parallel import hosts
from reloom.store import checksums, files, snapshot
from reloom.store.differences import differences, summarise
from reloom.store.run_folder import RunFolder
from reloom.store.snapshot import MANIFEST_FILE, WEIGHTS_PREFIX, DamagedError, Manifest

logger = logging.getLogger(__name__)

_UNFINISHED = ".unfinished"


@dataclasses.dataclass(frozen=True)
class Restored:
    step: int
    arrays: dict[str, jax.Array]
    progress: dict[str, Any]


class Checkpoints:
    """On a disk, a checkpoint counts once its folder is renamed; on object storage, once its manifest exists."""

    def __init__(self, folder: RunFolder, keep: int = 3) -> None:
        if keep < 1:
            raise UserError(f"a run must keep at least 1 checkpoint, not {keep}.")
        self._folder, self._root, self._keep = folder, folder.checkpoints_dir, keep
        self._sweeper: threading.Thread | None = None

    def path(self, step: int) -> epath.Path:
        return self._root / str(step)

    def steps(self) -> list[int]:
        return sorted(int(name) for name in files.names_in(self._root) if name.isdecimal() and self._is_finished(name))

    def ranked(self) -> list[int]:
        """The steps from the lowest score to the highest, and then those without one, newest first."""
        scores = self._scores()
        return sorted(scores, key=lambda step: (scores[step], -step))

    def save(self, step: int, arrays: Mapping[str, jax.Array], progress: dict[str, Any], score: float | None) -> None:
        """All hosts call it. When it returns, the checkpoint is whole."""
        self.wait()
        with hosts.together():
            _require_finite_weights(step, arrays)
        entries = {
            name: {"shape": list(arrays[name].shape), "dtype": arrays[name].dtype.name, "checksum": checksum}
            for name, checksum in _checksums(arrays).items()
        }
        manifest = Manifest(
            step, float(score) if score is not None and math.isfinite(score) else None, progress, entries
        )
        draft = self.path(step) if self._folder.is_remote else self._root / f"{step}{_UNFINISHED}"
        with self._cleaning_up_failure(step):
            if hosts.from_chief(lambda: self._begin(draft, manifest)):
                with hosts.together():
                    snapshot.write_shards(draft, arrays)
                hosts.from_chief(lambda: self._commit(draft, manifest))
        if hosts.is_chief():
            self._sweeper = threading.Thread(target=self._sweep)  # Deleting is slow on object storage.
            self._sweeper.start()

    def wait(self) -> None:
        """Returns when the files of the checkpoints that the last save displaced are gone."""
        if self._sweeper:
            self._sweeper.join()

    def restore_latest(self, targets: Mapping[str, jax.ShapeDtypeStruct]) -> Restored | None:
        """All hosts call it. None means that the run has never saved."""
        self.wait()
        damage: dict[int, str] = {}
        for step in reversed(hosts.from_chief(self.steps)):
            try:
                restored = self._restore(step, targets)
            except DamagedError as error:
                damage[step] = str(error)
                continue
            hosts.from_chief(lambda: self._set_aside(damage, restored.step))  # noqa: B023
            return restored
        if damage:  # They stay in place: set aside, they would let the same command start afresh unnoticed.
            problems = summarise([f"step {step}: {reason}" for step, reason in damage.items()])
            raise UserError(
                f"every checkpoint in {self._root} is damaged:{problems}\n"
                "Restore one from a copy, or start afresh with another -dir."
            )
        return None

    def _restore(self, step: int, targets: Mapping[str, jax.ShapeDtypeStruct]) -> Restored:
        problem = None
        with hosts.together():
            try:
                manifest = Manifest.read(self.path(step))
                if problems := differences(manifest.shapes(), targets):
                    raise UserError(
                        f"the checkpoint {self.path(step)} is of another model or optimizer:"
                        f"{summarise(problems)}\nUse the run's own settings, or another -dir."
                    )
                arrays = snapshot.read_arrays(self.path(step), targets)
            except DamagedError as error:
                problem = str(error)
        if problem := next(filter(None, hosts.exchange(problem)), None):  # Damage may lie in one host's shards alone.
            raise DamagedError(problem)
        manifest.require_checksums(_checksums(arrays))
        return Restored(step, arrays, manifest.progress)

    def _set_aside(self, damage: Mapping[int, str], good_step: int) -> None:
        for step, reason in damage.items():
            aside = self._root / f"{step}.damaged"
            while aside.exists():
                aside = aside.with_name(f"{aside.name}.again")
            self.path(step).rename(aside)
            logger.warning(
                f"the checkpoint of step {step} is damaged ({reason}). It is now {aside}; using step {good_step}."
            )

    def _begin(self, draft: epath.Path, manifest: Manifest) -> bool:
        """Returns whether the arrays need writing: a step that is saved again may only have gained a score."""
        self._folder.require_still_claimed()
        if manifest.step in self.steps():
            with contextlib.suppress(DamagedError):
                if Manifest.read(self.path(manifest.step)).arrays == manifest.arrays:
                    manifest.write(self.path(manifest.step))
                    return False
            self._retire(manifest.step)
        self._sweep()
        snapshot.make_folder(draft)
        return True

    def _commit(self, draft: epath.Path, manifest: Manifest) -> None:
        snapshot.merge_shards(draft)
        manifest.write(draft)
        if not self._folder.is_remote:
            flush(draft)
            draft.rename(self.path(manifest.step))
            flush(self._root)
        for step in set(self.steps()[: -self._keep]) - {self.ranked()[0], manifest.step}:
            self._retire(step)

    def _retire(self, step: int) -> None:
        """Hides a checkpoint in one move, so that no one ever finds half of it."""
        if self._folder.is_remote:
            (self.path(step) / MANIFEST_FILE).unlink()
        else:
            hidden = self._root / f"{step}.old{_UNFINISHED}"
            hidden.rmtree(missing_ok=True)
            self.path(step).rename(hidden)

    def _sweep(self) -> None:
        for name in files.names_in(self._root):
            if name.endswith(_UNFINISHED) or (name.isdecimal() and not self._is_finished(name)):
                with contextlib.suppress(OSError):  # The next save tries again.
                    (self._root / name).rmtree()

    @contextlib.contextmanager
    def _cleaning_up_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except ReloomError:
            raise
        except jax.errors.JaxRuntimeError:  # A lost host or a device's trouble, which others explain better.
            raise
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            if hosts.is_chief():
                self._sweep()
            cause = snapshot.first_cause(error)
            is_full = any(words in cause for words in ("No space left", "quota exceeded", "File too large"))
            raise RunError(
                f"could not save step {step} in {self._root}: {'the disk is full' if is_full else cause}. "
                f"Earlier checkpoints are intact. {'Free some space' if is_full else 'Mend that'} "
                "and run the same command again."
            ) from error

    def _is_finished(self, name: str) -> bool:
        return not self._folder.is_remote or (self._root / name / MANIFEST_FILE).exists()

    def _scores(self) -> dict[int, float]:
        scores = dict.fromkeys(self.steps(), math.inf)
        for step in scores:
            with contextlib.suppress(DamagedError):
                if (score := Manifest.read(self.path(step)).score) is not None:
                    scores[step] = score
        return scores


def _checksums(arrays: Mapping[str, Any]) -> dict[str, str]:
    sums = hosts.exchange({name: checksums.local_sum(array) for name, array in arrays.items()})
    return {name: checksums.combine(host[name] for host in sums) for name in arrays}


def _require_finite_weights(step: int, arrays: Mapping[str, Any]) -> None:
    """A finite gradient can still overflow a weight, and such a checkpoint would displace a good one."""
    for name, array in arrays.items():
        shards = checksums.local_shards(array) if name.startswith(WEIGHTS_PREFIX) else ()
        if not all(np.isfinite(values).all() for values, _ in shards):
            raise RunError(
                f"training diverged: {name} is not finite at step {step}, which was not saved. "
                "Lower the learning rate and run again; earlier checkpoints are intact."
            )
