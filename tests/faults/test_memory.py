"""What cannot fit is refused before it is allocated, with what would."""

import re
import shlex
from unittest import mock

import pytest

from reloom import environment
from reloom.cli.main import main
from reloom.errors import UserError
from reloom.evaluation.loss import Evaluator
from reloom.store import bundle, checkpoints
from reloom.training.trainer import Trainer
from tests.runs import tiny_arguments
from tests.store.test_fixtures import FIXTURES

pytestmark = pytest.mark.integration

STORED = FIXTURES / "version_2"


@pytest.fixture
def limit(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "_CONTAINER_LIMITS", (tmp_path / "absent", tmp_path / "memory.max"))
    monkeypatch.setattr("psutil.swap_memory", lambda: mock.Mock(total=0))
    return lambda size: (tmp_path / "memory.max").write_text(f"{size}\n")


def test_a_containers_limit_counts_as_the_machines_memory(limit):
    limit("max")
    environment.require_memory(4 * 10**8, "it", "")
    limit(2 * 10**8)
    with pytest.raises(UserError, match=r"needs 0\.4 GB, and this machine has 0\.2"):
        environment.require_memory(4 * 10**8, "it", "")


def test_a_model_too_large_to_train_is_neither_compiled_nor_allocated(limit, tmp_path, monkeypatch, capsys):
    limit(16 * 10**9)
    monkeypatch.setattr(Trainer, "jitted", None)
    monkeypatch.setattr(Trainer, "initialise", None)
    assert main(tiny_arguments(tmp_path / "run", gin="sizes.d_model = 32768")) == 2
    most, has = re.search(r"about ([\d,]+) parameters where this has ([\d,]+)", capsys.readouterr().err).groups()
    assert int(has.replace(",", "")) > 8 * 10**9 and 10**8 < int(most.replace(",", "")) < 16 * 10**9 / 12


def test_a_step_too_large_is_refused_first_with_settings_that_fit(limit, tmp_path, monkeypatch, capsys):
    limit(10**9)
    monkeypatch.setattr(Trainer, "temporary_bytes", lambda self: 10**9 * (self.step.accumulate == 1))
    command = tiny_arguments(tmp_path / "run", "gpt2", "-batch_size", 8, "-steps", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "initialise", None)
        assert main(command) == 2
    assert main([*command, *shlex.split(capsys.readouterr().err.rpartition(" GB, with ")[2])]) == 0


@pytest.mark.parametrize("name", ["bundle", "run"])
def test_a_model_too_large_to_load_is_not_read(name, limit, monkeypatch, capsys):
    limit(100)
    monkeypatch.setattr(bundle, "read_tensors", None)
    monkeypatch.setattr(checkpoints, "read_arrays", None)
    assert main(["generate", "-dir", str(STORED / name), "-prompt", "Hi"]) == 2
    assert "out of memory: this model needs" in capsys.readouterr().err


def test_evaluate_gives_its_own_advice(monkeypatch, capsys):
    monkeypatch.setattr(Evaluator, "temporary_bytes", lambda self: 10**15)
    assert main(["evaluate", "-dir", str(STORED / "bundle"), "-val", str(STORED / "chats.jsonl")]) == 2
    assert capsys.readouterr().err.endswith("Lower -batch_size or -max_length.\n")
