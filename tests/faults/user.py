"""A seeded user who trains, kills, damages, fine-tunes, exports and imports, and checks the outcome of every action.

What is right comes from watching what training hands to its checkpoints, and never from reading them back.
"""

import collections
import contextlib
import dataclasses
import io
import itertools
import json
import logging
import logging.handlers
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

from reloom.errors import UserError
from reloom.store.checkpoints import Checkpoints
from reloom.store.loading import build_stored_model, load_model, read_weights
from reloom.store.run_folder import RunFolder
from reloom.training.trainer import Trainer
from tests.faults import commands
from tests.faults.writes import copy_over, killed
from tests.store.samples import contents, flip_bit, truncate
from tests.store.test_fixtures import FIXTURES

ADAPTERS = (
    "-config", FIXTURES / "version_2" / "adapters.gin", "-train", FIXTURES / "version_2" / "chats.jsonl",
    "-eval_every", 2, "-gin", "run.schedule = @lr_schedules.constant", "-gin", "lr_schedules.constant.value = 0.01",
)  # fmt: skip
OWN_NAMES = ("notes.txt", "samples.json", "config.gin", "model.json", "a.unfinished", "checkpoints/a.unfinished")
EDIT = "sizes.n_heads = 1\n"


@dataclasses.dataclass(eq=False)
class Folder:
    """`path` has a parent to itself, which holds whatever a command drafts beside it."""

    path: Path
    flags: tuple = ()  # Of the command that trains it. Exports have none.
    source: "Folder | None" = None
    right: list = dataclasses.field(default_factory=list)  # The step and the weights of each model that it may give.
    scores: dict = dataclasses.field(default_factory=dict)
    model: object = None
    frozen: dict = dataclasses.field(default_factory=dict)
    own: dict = dataclasses.field(default_factory=dict)  # The user's files in it.
    may_refuse: bool = True  # It is empty or damaged.
    copy: "Folder | None" = None  # From before it was damaged.

    @property
    def steps(self):
        return Checkpoints(RunFolder(self.path)).steps()


class User:
    """Works in the current folder, where `commands.prepare` has been. A broken promise is an AssertionError."""

    def __init__(self, seed, flags=()):
        self.chance, self.flags = random.Random(seed), (*flags, "-gin", "run.keep_checkpoints = 2")
        self.tally, self.folders, self._fates, self.was_killed = collections.Counter(), [], [], False
        self.runs, self.bundles = [self._new(commands.STARTED_WITH)], [self._new()]
        self.llama, self.hub, self.imported = self._new(), self._new(), self._new()
        shutil.copytree(FIXTURES / "version_2" / "bundle", self.llama.path)
        self._expect(self.llama, load_model(self.llama.path))
        self.llama.may_refuse = False

    def act(self, name=None, folder=None):
        weights = {"train": 6, "fine_tune": 1, "damage": 4, "leave_a_file": 3, "export": 3, "reimport": 1}
        name = name or self.chance.choices([*weights], [*weights.values()])[0]
        before = {other.path: contents(other.path) for other in self.folders}
        with contextlib.redirect_stdout(io.StringIO()):
            touched = getattr(self, name)(*[folder] * bool(folder))
        self.tally[name] += 1
        for other in self.folders:
            now = contents(other.path)
            assert other.own.items() <= now.items(), f"{name} changed a file of the user's in {other.path}"
            assert other in touched or now == before.get(other.path, {}), f"{name} changed {other.path}"
        for other in touched:
            if other is not self.hub:
                self.read(other, self.chance.choice(["best", "latest"]))

    def train(self, run=None):
        run = run or self.chance.choice(self.runs)
        saved, before = run.steps, contents(run.path)
        if not saved:  # It starts again, from its source as that is now.
            run.right, run.scores = [], {}
        flags = *run.flags, *self.flags, "-steps", max(saved, default=0) + self.chance.choice([2, 4])
        with self._watching(run):
            status, said = self._command(run, "train", "-dir", run.path, *flags)
        if status:
            assert run.copy or (not saved and run.source and run.source.may_refuse), said
            kept = {path: content for path, content in before.items() if path.parts[0].startswith(("check", "metr"))}
            assert kept.items() <= contents(run.path).items(), "a refusal changed the run"
            self._restore(run)
        elif run.copy:
            index = json.loads((run.copy.path / "run.json").read_text()) if run.copy.steps else {}
            assert "Resuming" in said or not index.get("has_saved"), "it started afresh"
        else:
            assert max(run.steps, default=0) >= max(saved, default=0), "a checkpoint was lost"
            run.may_refuse = not run.steps
        return [run]

    def fine_tune(self, source=None):
        source = source or self.chance.choice([self.llama, *self.runs, *self.bundles])
        is_llama = source is self.llama or "Llama" in getattr(source.model, "name", "")
        if source.model is None:
            return []
        self.runs.append(
            run := self._new((*(ADAPTERS if is_llama else commands.STARTED_WITH), "-init_from", source.path))
        )
        run.source = source
        return self.train(run)

    def damage(self, folder=None):
        folder = folder or self.chance.choice([*self.runs, *self.bundles])
        found = sorted(path for path in folder.path.rglob("*") if not any(self._holds(path, folder)))
        # By kind first, since most paths are the arrays' and the cache's.
        kinds = collections.defaultdict(list)
        for path in found:
            parts = path.relative_to(folder.path).parts
            kinds[parts[0], *parts[2:3] * (parts[0] == "checkpoints"), len(parts) == 1].append(path)
        if not kinds:
            return []
        path, (best, _), steps = (
            self.chance.choice(self.chance.choice([*kinds.values()])),
            self.read(folder),
            folder.steps,
        )
        self._keep_copy(folder)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            self.chance.choice([flip_bit, truncate, Path.unlink] if path.stat().st_size else [Path.unlink])(path)
        step, warnings = self.read(folder)
        if best is None:  # A second flip of a bit can undo the first.
            return [folder]
        # Removing the newest checkpoint whole is how one goes back a step, and leaves no trace.
        assert step in (best, None) or warnings or folder.steps[-1] < steps[-1], f"{path} changed the best unsaid"
        return [folder]

    def leave_a_file(self, folder=None):
        folder = folder or self.chance.choice([*self.runs, *self.bundles, self.hub])
        path = folder.path / self.chance.choice(OWN_NAMES)
        if path.exists() and (path.name == "model.json" or not folder.flags):
            self._keep_copy(folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((path.read_bytes() if path.exists() else b"") + EDIT.encode())
        folder.own[path.relative_to(folder.path)] = path.read_bytes()
        return [folder]

    def export(self, source=None, target=None, form="bundle"):
        source = source or self.chance.choice(self.runs)
        if target is None and (self.bundles[-1].own or self.bundles[-1].copy) and self.chance.random() < 0.5:
            self.bundles.append(self._new())  # As the refusal would advise.
        target, model = target or self.bundles[-1], self.read(source)[0] and load_model(source.path)
        status, said = self._command(target, "export", "-dir", source.path, "-format", form, "-out", target.path)
        if status:
            assert not model or target.own or target.copy, said
        else:
            self._expect(target, model)
        return [target]

    def reimport(self, source=None):
        touched = self.export(source, self.hub, "huggingface")
        status, said = self._command(self.imported, "import", "-from", self.hub.path, "-dir", self.imported.path)
        if status:
            assert self.hub.may_refuse or self.hub.own, said
        else:
            self.imported.right += [(0, _unpadded(weights, self.hub.model.vocab_size)) for _, weights in self.hub.right]
            self.imported.may_refuse = self.was_killed
        if self.hub.own:
            self.hub = self._new()
        return [*touched, self.imported] if touched[0] is self.hub else [self.imported]

    def read(self, folder, choice="best"):
        """The step that it gives, which must be a right model, or None for a refusal; and any warnings."""
        with _listening() as records:
            try:
                stored = read_weights(folder.path, choice)
                config = build_stored_model(stored, trusted=False).config
            except UserError as refusal:
                assert folder.may_refuse, refusal
                self.tally["refused reads"] += 1
                return None, []
        assert any(step == stored.step and _same(weights, stored.weights) for step, weights in folder.right), (
            folder.path
        )
        if folder.flags:
            assert not folder.model.differences(config) and EDIT not in stored.settings.text()
            ranking = (lambda step: (folder.scores[step], -step)) if choice == "best" else (lambda step: -step)
            reached = [step for step in folder.scores if step <= folder.steps[-1]]
            assert folder.copy or stored.step == min(reached, key=ranking)
        self.tally["right reads"] += 1
        return stored.step, [
            record for record in records if record.levelno >= logging.WARNING and "edited" not in record.msg
        ]

    def _new(self, flags=()):
        self.folders.append(Folder(Path(f"folder-{len(self.folders)}", "model").absolute(), flags))
        self.folders[-1].path.parent.mkdir()
        return self.folders[-1]

    def _command(self, folder, *arguments):
        """Half of them are killed, each at any one of its writes with equal chance."""
        moments, writes = random.Random(self.chance.random()), itertools.count(1)
        self._fates = self._fates or self.chance.sample([True, False], 2)
        is_doomed = self._fates.pop()
        with (
            killed(folder.path.parent, lambda: is_doomed and moments.random() < 1 / next(writes)) as taken,
            contextlib.redirect_stderr(io.StringIO()) as said,
        ):
            status = commands.reloom(*arguments)
        assert status == 0 or (status == 2 and "Error: " in said.getvalue()), said.getvalue()
        self.was_killed = bool(taken)
        self.tally.update(kills=self.was_killed, refusals=bool(status))
        return status, said.getvalue()

    def _expect(self, folder, loaded):
        was_killed = self.was_killed
        weights = {name: np.asarray(x) for name, x in loaded.weights.items()}
        folder.right = [*folder.right * was_killed, (loaded.step, weights)]
        folder.may_refuse, folder.model = was_killed, loaded.model.config

    @contextlib.contextmanager
    def _watching(self, run):
        save, initialise = Checkpoints.save, Trainer.initialise

        def note_start(trainer, seed, given=None):
            if run.source:
                assert any(_same(weights, given or {}) for _, weights in run.source.right), "it left its source"
            initialise(trainer, seed, given)
            run.model, run.frozen = trainer.step.model.config, _copied(trainer.frozen_arrays())

        def note_save(checkpoints, step, arrays, progress, score):
            trained = {name.removeprefix("weights."): x for name, x in arrays.items() if name.startswith("weights.")}
            weights = _copied(trained) | run.frozen
            assert all(_same(weights, old) for other, old in run.right if other == step), "a resume was not exact"
            run.right.append((step, weights))
            run.scores[step] = score
            save(checkpoints, step, arrays, progress, score)

        with mock.patch.object(Checkpoints, "save", note_save), mock.patch.object(Trainer, "initialise", note_start):
            yield

    def _keep_copy(self, folder):
        if not folder.copy:
            folder.copy = dataclasses.replace(folder, path=folder.path.parent.with_suffix(".copy"), own={**folder.own})
            copy_over(folder.path, folder.copy.path)
        folder.may_refuse = True

    def _restore(self, folder):
        """The remedy that a refusal of damage offers."""
        if copy := folder.copy:
            copy_over(copy.path, folder.path)
            for field in ("right", "scores", "frozen", "own", "may_refuse", "copy"):
                setattr(folder, field, getattr(copy, field))

    @staticmethod
    def _holds(path, folder):
        return ((folder.path / name).is_relative_to(path) for name in folder.own)


def _copied(arrays):
    return {name: np.array(x) for name, x in arrays.items()}


def _unpadded(weights, vocab_size):
    """Hugging Face's format has no rows past the vocabulary, so they come back as zeros."""
    table = weights["tokens.embedding"].copy()
    table[vocab_size:] = 0
    return weights | {"tokens.embedding": table}


def _same(first, second):
    def bits(weights):
        return {name: np.asarray(x).astype(np.float32).tobytes() for name, x in weights.items()}

    return bits(first) == bits(second)


@contextlib.contextmanager
def _listening():
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("reloom")
    with mock.patch.object(logger, "handlers", [handler]):
        yield handler.buffer
