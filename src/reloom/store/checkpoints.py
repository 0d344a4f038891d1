"""A run's checkpoints and frozen weights: saving so that a kill loses none, and resuming past damage."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from reloom.deferred import MOST_READ_AT_ONCE, Deferred
from reloom.errors import RunError, UserError
from reloom.parallel import hosts
from reloom.store import steps
from reloom.store.arrays import Save, combine, in_parts, local_shards, local_sum, read_arrays
from reloom.store.run_folder import RunFolder
from reloom.store.steps import BEST_LOSS, REFERENCE, WEIGHTS_PREFIX, DamagedError, Manifest
from reloom.store.stored import differences, require_room_for_weights, summarise

logger = logging.getLogger(__name__)

Targets = Mapping[str, jax.ShapeDtypeStruct]
_PARTS, _PART_BYTES = "parts", 2**28


@dataclasses.dataclass(frozen=True)
class Restored:
    step: int
    arrays: dict[str, jax.Array]
    progress: dict[str, Any]
    frozen: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: RunFolder, keep: int = 3) -> None:
        if keep < 1:
            raise UserError(f"a run must keep at least 1 checkpoint, not {keep}.")
        self._folder, self._root, self._keep = folder, folder.checkpoints_dir, keep
        self.frozen_path = self._root / "frozen" / "0"
        self._saving: Save | None = None
        self._frozen_digest: str | None = None

    def path(self, step: int) -> epath.Path:
        return self._root / str(step)

    def steps(self) -> list[int]:
        return steps.finished(self._root)

    def ranked(self) -> list[int]:
        return steps.ranked(dict.fromkeys(self.steps()) | steps.scores(self._root, self._folder.scored_after()))

    def save_frozen(self, weights: Mapping[str, Any]) -> None:
        """Stores the weights that never train, if any. All hosts call it, before a run's first `save`.

        Deferred ones go a part at a time, into folders from 1 on, whose digests folder 0 lists.
        """
        self.wait()
        root = self.frozen_path.parent
        hosts.from_chief(lambda: root.rmtree(missing_ok=True))  # Of a start that never saved.

        def save(number: int, arrays: Mapping[str, Any], progress: dict[str, Any]) -> str:
            self._start(root, Manifest(number, None, progress), arrays, lambda: None)
            self.wait()
            return hosts.from_chief(lambda: Manifest.read(root / str(number)).digest)

        deferred = {name: x for name, x in weights.items() if isinstance(x, Deferred)}
        digests = [
            save(number, {name: np.asarray(x) for name, x in part.items()}, {})
            for number, part in enumerate(in_parts(deferred, _PART_BYTES), 1)
        ]
        if weights:
            rest = {name: x for name, x in weights.items() if name not in deferred}
            self._frozen_digest = save(0, rest, {_PARTS: digests} if digests else {})

    def save(self, step: int, arrays: Mapping[str, jax.Array], progress: dict[str, Any], score: float | None) -> None:
        """Waits for the save before, and starts this one. All hosts call it, and may then donate the arrays."""
        self.wait()
        with hosts.together():
            _require_finite_weights(step, arrays)
        score = float(score) if score is not None and math.isfinite(score) else None
        self._start(self._root, Manifest(step, score, progress, frozen=self._frozen_digest), arrays, self._after_commit)

    def wait(self) -> None:
        """Returns when the last save is whole, or raises its failure."""
        saving, self._saving = self._saving, None
        if saving:
            saving.wait()

    def restore_latest(self, targets: Targets, frozen_targets: Targets | None = None) -> Restored | None:
        """All hosts call it. None means that the run has never saved. Frozen weights that were deferred are again."""
        self.wait()
        damage: dict[int, str] = {}
        ranked = hosts.from_chief(self.ranked)
        # The best is checked too, or pruning would keep a damaged one and delete the runner-up.
        found = self._first_intact(ranked, targets, damage)
        if found and found[0] != max(set(ranked) - damage.keys()):
            del found  # The devices may have no room for both.
            found = self._first_intact(sorted(set(ranked) - damage.keys(), reverse=True), targets, damage)
        if found:
            step, manifest, arrays = found
            frozen = self._restore_frozen(manifest, frozen_targets or {})
            hosts.from_chief(lambda: self._set_aside(damage, step))
            progress = hosts.from_chief(lambda: self._with_best_kept(step, manifest.progress))
            return Restored(step, arrays, progress, frozen)
        if damage:  # They stay in place: set aside, they would let the same command start afresh unnoticed.
            problems = summarise([f"step {step}: {reason}" for step, reason in damage.items()])
            raise UserError(
                f"every checkpoint in {self._root} is damaged:{problems}\n"
                "Restore one from a copy, or start afresh with another -dir."
            )
        return None

    @contextlib.contextmanager
    def reading_frozen(self, owner: Manifest) -> Iterator[dict[epath.Path, Manifest]]:
        """Their parts. Damage here is no reason to fall back, since every checkpoint shares these weights."""
        try:
            digests = [owner.frozen, *Manifest.read(self.frozen_path).progress.get(_PARTS, ())]
            paths = (self.frozen_path.with_name(str(number)) for number in range(len(digests)))
            parts = {path: Manifest.read(path) for path in paths}
            if [manifest.digest for manifest in parts.values()] != digests:
                raise DamagedError(f"step {owner.step} was trained with others")
            yield parts
        except DamagedError as error:
            raise UserError(
                f"the frozen weights in {self.frozen_path.parent} are damaged ({error}). "
                "Restore them from a copy, or start afresh with another -dir."
            ) from None

    def _start(
        self, root: epath.Path, manifest: Manifest, arrays: Mapping[str, jax.Array], after_commit: Callable[[], None]
    ) -> None:
        self._saving = Save(root, manifest, arrays, self._folder.require_still_claimed, after_commit)

    def _after_commit(self) -> None:
        self._folder.note_saved()
        steps.prune(self._root, self._keep, self._folder.scored_after())

    def _first_intact(
        self, candidates: list[int], targets: Targets, damage: dict[int, str]
    ) -> tuple[int, Manifest, dict[str, jax.Array]] | None:
        """Adds those that it passes over to `damage`."""
        for step in candidates:
            try:
                return step, *_restore(self.path(step), targets)
            except DamagedError as error:
                damage[step] = str(error)
        return None

    def _restore_frozen(self, owner: Manifest, targets: Targets) -> dict[str, Any]:
        self._frozen_digest = owner.frozen
        if owner.frozen is None:
            _require_same_arrays(self.path(owner.step), {}, targets)
            return {}
        with self.reading_frozen(owner) as parts:
            del parts[self.frozen_path]
            deferred = {name: x for path, part in parts.items() for name, x in _deferred(path, part).items()}
            return deferred | _restore(self.frozen_path, {n: x for n, x in targets.items() if n not in deferred})[1]

    def _set_aside(self, damage: Mapping[int, str], good_step: int) -> None:
        for step, reason in {**steps.manifests(self._root)[1], **damage}.items():
            aside = self._root / f"{step}.damaged"
            while aside.exists():
                aside = aside.with_name(f"{aside.name}.again")
            self.path(step).rename(aside)
            logger.warning(
                f"the checkpoint of step {step} is damaged ({reason}). It is now {aside}; using step {good_step}."
            )

    def _with_best_kept(self, step: int, progress: dict[str, Any]) -> dict[str, Any]:
        """If the best checkpoint is lost, later ones compete with the best that is left."""
        scores = steps.scores(self._root, after := self._folder.scored_after())
        if step > after and (warning := steps.lost_best(progress, scores)):
            logger.warning(f"{warning}.")
            return progress | {BEST_LOSS: scores[steps.ranked(scores)[0]]}
        return progress


def _restore(checkpoint: epath.Path, targets: Targets) -> tuple[Manifest, dict[str, jax.Array]]:
    problem = None
    with hosts.together():
        try:
            manifest = Manifest.read(checkpoint)
            _require_same_arrays(checkpoint, manifest.shapes(), targets)
            arrays = read_arrays(checkpoint, targets)
        except DamagedError as error:
            problem = str(error)
    if problem := next(filter(None, hosts.exchange(problem)), None):  # Damage may lie in one host's shards alone.
        raise DamagedError(problem)
    sums = hosts.exchange({name: local_sum(array) for name, array in arrays.items()})
    manifest.require_checksums({name: combine(host[name] for host in sums) for name in arrays})
    return manifest, arrays


def _require_same_arrays(checkpoint: epath.Path, stored: Targets, targets: Targets) -> None:
    if problems := differences(stored, targets):
        raise UserError(
            f"the checkpoint {checkpoint} is of another model or optimizer:{summarise(problems)}\n"
            "Use the run's own settings, or another -dir."
        )


def _require_finite_weights(step: int, arrays: Mapping[str, Any]) -> None:
    """A finite gradient can still overflow a weight, and such a checkpoint would displace a good one."""
    for name, array in arrays.items():
        shards = local_shards(array) if name.startswith(WEIGHTS_PREFIX) else ()
        if not all(np.isfinite(values).all() for values, _ in shards):
            raise RunError(
                f"training diverged: {name} is not finite at step {step}, which was not saved. "
                "Lower the learning rate and run again; earlier checkpoints are intact."
            )


def read_chosen(run: RunFolder, choice: str) -> tuple[int, dict[str, Any]]:
    checkpoints, folder = Checkpoints(run), run.path
    damage: dict[int, str] = {}
    # Listed afresh each time: a run in progress may delete a checkpoint while it is being read.
    while candidates := [step for step in _candidates(checkpoints, choice) if step not in damage]:
        step = candidates[0]
        try:
            manifest = Manifest.read(checkpoints.path(step))
            weights = _read_trained(checkpoints.path(step), manifest)
        except DamagedError as error:
            if step in checkpoints.steps():
                damage[step] = str(error)
            continue
        if choice == "best":
            damage |= _passed_over(run, step)
        for damaged, reason in damage.items():
            logger.warning(f"the checkpoint of step {damaged} is damaged ({reason}); using step {step}.")
        return step, weights | _read_frozen(checkpoints, manifest)
    existing = checkpoints.steps()
    if damage:
        problems = summarise([f"step {step} is damaged: {reason}" for step, reason in damage.items()])
        other = f", or choose -checkpoint {max(left)}" if (left := {*existing} - {*damage}) else ""
        raise UserError(f"cannot read {folder}:{problems}\nRestore it from a copy{other}.")
    if existing:
        raise UserError(f"{folder} has no checkpoint of step {choice}. It has steps {', '.join(map(str, existing))}.")
    run.require_checkpoints_kept()
    raise UserError(f"{folder} has no checkpoint yet. Let the command that trains it reach its first one.")


def read_reference(run: RunFolder, step: int) -> dict[str, Any]:
    """The frozen weights, and the trained ones as they were at the start if the run kept those."""
    checkpoints = Checkpoints(run)
    weights = _read_frozen(checkpoints, Manifest.read(checkpoints.path(step)), with_reference=True)
    return {name.removeprefix(f"{REFERENCE}."): x for name, x in weights.items()}


def _read_frozen(checkpoints: Checkpoints, owner: Manifest, with_reference: bool = False) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    if owner.frozen:
        with checkpoints.reading_frozen(owner) as parts:
            is_large = sum(_size(part.shapes()) for part in parts.values()) > MOST_READ_AT_ONCE
            for path, part in parts.items():
                names = [name for name in part.arrays if with_reference or not name.startswith(f"{REFERENCE}.")]
                found = _deferred(path, part) if is_large or not names else _read(path, part, names)
                weights |= {name: found[name] for name in names}
    return weights


def _passed_over(run: RunFolder, chosen: int) -> dict[int, str]:
    """The checkpoints that may be better but cannot be ranked. It warns if a better one is gone altogether."""
    found, damage = steps.manifests(run.checkpoints_dir)
    after = run.scored_after()
    scores = {step: manifest.score for step, manifest in found.items() if step > after}
    if scores and not damage and (warning := steps.lost_best(found[max(found)].progress, scores)):
        logger.warning(f"{warning}; using step {chosen}.")
    return damage


def _candidates(checkpoints: Checkpoints, choice: str) -> list[int]:
    if choice == "best":
        return checkpoints.ranked()
    return [step for step in reversed(checkpoints.steps()) if choice == "latest" or step == int(choice)]


def _size(shapes: Targets) -> int:
    return sum(x.size * x.dtype.itemsize for x in shapes.values())


def _read_trained(checkpoint: epath.Path, manifest: Manifest) -> dict[str, Any]:
    wanted = {name: x for name, x in manifest.shapes().items() if name.startswith(WEIGHTS_PREFIX)}
    if is_large := _size(wanted) > MOST_READ_AT_ONCE:
        for part in in_parts(wanted, _PART_BYTES):  # Checked now, while another checkpoint can take its place.
            _read(checkpoint, manifest, part)
    arrays: dict[str, Any] = _deferred(checkpoint, manifest) if is_large else _read(checkpoint, manifest, wanted)
    return {name.removeprefix(WEIGHTS_PREFIX): arrays[name] for name in wanted}


def _deferred(checkpoint: epath.Path, manifest: Manifest) -> dict[str, Deferred]:
    def read(name: str) -> np.ndarray:
        try:
            return _read(checkpoint, manifest, [name])[name]
        except DamagedError as error:
            raise UserError(
                f"{checkpoint} is damaged or gone ({error}). Restore it from a copy or, if the run is training, "
                "try again."
            ) from None

    return {name: Deferred(x.shape, x.dtype, functools.partial(read, name)) for name, x in manifest.shapes().items()}


def _read(checkpoint: epath.Path, manifest: Manifest, names: Collection[str]) -> dict[str, np.ndarray]:
    wanted = {name: x for name, x in manifest.shapes().items() if name in names}
    require_room_for_weights(_size(wanted))
    arrays = read_arrays(checkpoint, wanted)
    manifest.require_checksums({name: combine([local_sum(x)]) for name, x in arrays.items()})
    return arrays
