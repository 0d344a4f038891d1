"""Each refusal's remedy is taken from its message and carried out.

A remedy that trains counts here once the run is accepted and about to compile. `exhaustive` trains it to the end.
Restoring a damaged folder from a copy is part of test_any_history.py.
"""

import re
import shlex
import shutil
from pathlib import Path

import jax
import pytest

from reloom.store.loading import read_weights
from reloom.training import job, trainer
from tests.faults.commands import reloom, train, write_pairs
from tests.runs import PAIRS
from tests.store.samples import flip_bit

pytestmark = pytest.mark.integration


class AcceptedError(Exception):
    pass


@pytest.fixture(params=["accepted", pytest.param("trained", marks=pytest.mark.exhaustive)])
def works(request, home, monkeypatch):
    def accept(*_):
        raise AcceptedError

    def check(command, *flags, **options):
        if request.param == "trained":
            assert command(*flags, **options) == 0
            return
        with monkeypatch.context() as patch, pytest.raises(AcceptedError):
            patch.setattr(job, "Loop", accept)
            command(*flags, **options)

    return check


@pytest.fixture
def refusal(capsys):
    def message(status, expected=2):
        assert status == expected
        return capsys.readouterr().err.rpartition("Error: ")[2]

    return message


def offered(pattern, message):
    return shlex.split(re.search(pattern, message)[0])


@pytest.mark.parametrize(
    ("flags", "keeps_weights"),
    [
        (["-gin", "sizes.d_ff = 8"], False),
        (["-max_length", 32], False),
        (["-vocab_size", 280], False),
        (["-seed", 1], True),
        (["-gin", "lora.rank = 2"], True),
        (["-train", "other.tsv"], True),
        (["-train", "other.tsv", "-tokenizer", "run/bpe.model"], True),
    ],
)
def test_of_a_refused_resume(works, refusal, flags, keeps_weights):
    write_pairs("other.tsv", PAIRS[1:])
    message = refusal(train(*flags))
    if "-train" not in flags:
        works(reloom, *offered(r"(?<=reloom )train -dir .*", message))
    assert ("-init_from" in message) == keeps_weights
    source = offered(r"-init_from [^,\n]+", message) if keeps_weights else []
    works(train, *(flags[:2] if "leave out -tokenizer" in message else flags), *source, folder="new")


@pytest.mark.parametrize(
    "bindings",
    [
        ["sizes.n_heads = 4"],
        ["sizes.n_layers = 2"],
        ["sizes.d_model = 8"],
        ["sizes.d_ff = 8", "sizes.n_heads = 4"],
    ],
)
def test_of_a_fine_tune_that_differs_from_its_source(works, refusal, bindings):
    flags = ["-init_from", "run", *(part for binding in bindings for part in ("-gin", binding))]
    for _ in bindings:
        flags += offered(r'-gin "run\.init_.*"', refusal(train(*flags, folder="new")))
    works(train, *flags, folder="new")


def test_of_a_misplaced_init_from(works, refusal):
    works(train, "-init_from", "run", *offered(r"(?<=such as )-dir .*", refusal(train("-init_from", "run"))))
    assert "Leave out -tokenizer" in refusal(train("-init_from", "run", "-tokenizer", "run/bpe.model", folder="new"))
    assert reloom("export", "-dir", "run", "-out", "a bundle") == 0
    works(train, *offered(r"-init_from .*(?= with)", refusal(train(folder="a bundle"))), folder="new")


def test_of_settings_that_cannot_work(works, refusal):
    works(train, "-steps", 6, *offered(r"-gin '.*'", refusal(train("-gin", "run.eval_rows = 2"))))
    works(train, *offered(r"-batch_size \d+", refusal(train("-batch_size", 6, folder="a"))), folder="a")
    broken = "-gin", "run.schedule = @lr_schedules.warmup"
    schedule = offered(r"@\w+", refusal(train(*broken, folder="b")))[0]
    works(train, *broken, "-gin", f"run.schedule = {schedule}", folder="b")
    for name in re.findall(r"@\w+", refusal(train("-gin", "run.optimizer = @GPT2", folder="c"))):
        works(train, "-gin", f"run.optimizer = {name}", folder=name)


@pytest.mark.parametrize("lost", ["checkpoints", "run.json"])
def test_of_a_run_that_has_lost_a_part(works, refusal, lost):
    Path("run", lost).rename("moved")
    message = refusal(train())
    if "Move them away" in message:
        for name in ("checkpoints", "metrics.jsonl"):
            Path("run", name).rename(name)
    else:
        Path("moved").rename(offered(r"(?<=Restore )\S+", message)[0])
    works(train, "-steps", 6)


def test_of_a_checkpoint_that_cannot_be_read(home, refusal):
    flip_bit(Path("run/checkpoints/4/manifest/checkpoint.json"))
    export = "export", "-dir", "run", "-out", "bundle"
    assert reloom(*export, *offered(r"-checkpoint \d+", refusal(reloom(*export, "-checkpoint", 4)))) == 0
    assert (
        reloom(*export, "-checkpoint", offered(r"(?<=has steps )\d+", refusal(reloom(*export, "-checkpoint", 3)))[0])
        == 0
    )
    shutil.rmtree("run/checkpoints/2/arrays")
    assert "-checkpoint" not in refusal(reloom(*export))
    assert "Leave out -checkpoint" in refusal(reloom("export", "-dir", "bundle", "-out", "b", "-checkpoint", 3))
    assert reloom("export", "-dir", "bundle", "-out", "b") == 0


def test_of_a_model_that_needs_importing(home, refusal):
    assert reloom("export", "-dir", "run", "-format", "huggingface", "-out", "their model") == 0
    Path("their model/export.json").unlink()
    command = offered(r"(?<=reloom )import .*", refusal(reloom("generate", "-dir", "their model", "-prompt", "Hi")))
    assert reloom(*command) == 0
    assert read_weights(command[-1]).weights.keys() == read_weights("run").weights.keys()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "remedy",
    [
        ["-batch_size", 16],
        ["-gin", "run.accumulate = 4"],
        ["-gin", "mesh.fsdp = -1"],
        ["-gin", "recompute.mixer = 'all'", "-gin", "recompute.mlp = 'all'"],
    ],
)
def test_of_a_resume_that_is_out_of_memory(home, refusal, monkeypatch, remedy):
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "one_step", lambda *_: jax.numpy.zeros(2**50, "int8").block_until_ready())
        message = refusal(train("-steps", 6, "-batch_size", 64))
    assert re.search(r"-batch_size|\w+\.\w+", " ".join(map(str, remedy)))[0] in message
    assert train("-steps", 6, "-batch_size", 64, *remedy) == 0


@pytest.mark.exhaustive
def test_of_a_run_that_diverged(home, refusal):
    flags = "-steps", 30, "-gin", "run.schedule = @warmup_linear", "-gin"
    assert re.search(
        "Lower (run.learning_rate|the learning rate)", refusal(train(*flags, "run.learning_rate = 1e30"), 1)
    )
    assert train(*flags, "run.learning_rate = 0.001") == 0
