"""`reloom sweep` and `reloom.sweep`."""

import json
import re

import pytest

import reloom
from reloom.api import sweeping
from reloom.api.flags import config_from
from reloom.api.sweeping import grid_of
from reloom.cli.main import main
from reloom.config.layering import draft
from reloom.errors import RunError
from tests.runs import read_metrics, tiny_arguments

pytestmark = pytest.mark.integration

RATES = "run.learning_rate = [0.01, 0.02]"


def command(folder, *flags):
    return ["sweep", *tiny_arguments(folder, "gpt2", *flags, gin="sizes.n_layers = 1")[1:]]


def names(**flags):
    return [point.name for point in grid_of({"config": "gpt2", **flags})]


def test_every_combination_comes_before_the_next_seed_and_keeps_its_name_as_the_grid_grows():
    vary = ["sizes.n_layers = [1, 2]", "Decoder.blocks = [[@LocalBlock, @LSHBlock]]"]
    first = [f"blocks=LocalBlock+LSHBlock,n_layers={n},seed=0" for n in (1, 2)]
    assert names(vary=vary) == first
    assert names(vary=vary[::-1], seeds=2) == first + [name.replace("seed=0", "seed=1") for name in first]
    assert names(vary=["LocalBlock.window = [4]", "LSHBlock.window = [8]", "tokenizer.seed = [1]"], seed=7) == [
        "LSHBlock.window=8,LocalBlock.window=4,tokenizer.seed=1,seed=7"
    ]


def test_any_values_give_safe_and_distinct_folders():
    values = ["../a b", "../a/b", "x" * 300 + "1", "y" + "x" * 300 + "1", "안녕", "", {"a": 1}, []]
    found = names(vary=[f"data.system = {values!r}", *(f"a.{'b' * 30}{n} = [1]" for n in range(9))])
    assert len(set(found)) == len(values) and all(re.fullmatch(r"[\w.,=+-]{1,255}", name) for name in found)


def test_presets_vary_and_varied_steps_beat_a_configs_epochs():
    points = grid_of({"vary": ["config = ['gpt2', 'relm']", "run.steps = [5]"], "gin": ["run.epochs = 2"]})
    runs = [draft(config_from(point.flags)).spec.settings.values_of("run") for point in points]
    assert len({run["model"] for run in runs}) == 2 and {(run["steps"], run["epochs"]) for run in runs} == {(5, None)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to vary"),
        (["-seeds", "0"], "-seeds"),
        (["-seeds", "1000000000"], "fewer values"),
        (["-vary", "sizes.n_layers = 2"], "a list of its values"),
        (["-vary", "sizes.n_layers = [2, 2]"], "each value of -vary once"),
        (["-vary", "run.seed = [1]", "-seeds", "2"], "varied twice"),
        (["-vary", "run.epochs = [1, 2]", "-steps", "2"], "-steps would override"),
        (["-vary", "config = ['gpt2']"], "-config would override"),
        (["-vary", "sizes.n_layer = [1, 2]"], "-vary: there is no setting sizes.n_layer. Did you mean"),
        (["-vary", "sizes.n_layers = [1, 0]"], "in the run n_layers=0,seed=0"),
        (["-vary", "LSHBlock.window = [4, 8]"], "no run of the sweep reads LSHBlock.window"),
        (["-vary", "n_layers = [1, 2]"], "runs that are the same"),
        (["-seeds", "2", "-out", "r.pdf"], "End it in .html or .png"),
    ],
)
def test_a_slip_is_found_before_anything_trains(tmp_path, capsys, flags, message):
    assert main(command(tmp_path / "grid", *flags)) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "grid").exists()


def test_a_stopped_sweep_resumes_and_ends_with_the_report(tmp_path, capsys):
    class StopTheSecond(reloom.Callback):
        def on_step(self, status, metrics):
            if "0.02" in status.dir:
                status.stop()

    arguments = command(root := tmp_path / "grid", "-vary", RATES, "-json")
    data = {"config": f"{root}.gin", "train": f"{root}.tsv", "val": f"{root}.tsv"}
    begun = reloom.sweep(root, vary=RATES, callbacks=[StopTheSecond()], **data)
    done, cut = (root / name for name in begun.runs)
    assert begun.stopped.step < 4 and begun.report is None
    (shared,) = (done / "cache").glob("tokenizer-*/manifest.json")
    assert shared.samefile(cut / shared.relative_to(done))

    before = read_metrics(done)
    assert main(arguments) == 0
    report = json.loads(capsys.readouterr().out)
    assert read_metrics(done) == before and [line["step"] for line in read_metrics(cut)] == [1, 2, 3, 4]
    assert report["runs"][1]["settings"] == {"run.learning_rate": "0.02"}
    assert main([*arguments, "-gin", "run.clip_norm = 2.0"]) == 2
    assert capsys.readouterr().err.count("run.clip_norm: was 1.0, is now 2.0") == 2
    assert report["out"] == str(root / "report.html") and cut.name in (root / "report.html").read_text()
    assert main([*arguments, "-dir", str(done)]) == 2 and "is a file, a run or a bundle" in capsys.readouterr().err


def test_a_run_that_fails_does_not_stop_the_others(tmp_path, monkeypatch, capsys):
    def train_or_diverge(directory, flags, callbacks):
        if "0.01" in directory:
            raise RunError("training diverged.")
        return real(directory, flags, callbacks)

    real = sweeping.run_flags
    monkeypatch.setattr(sweeping, "run_flags", train_or_diverge)
    assert main(command(tmp_path / "grid", "-vary", RATES, "-dry_run")) == 1
    printed = capsys.readouterr()
    assert re.fullmatch(r"learning_rate=0.02,seed=0: [\d,]+ parameters.*\n", printed.out)
    assert "learning_rate=0.01,seed=0 failed: training diverged." in printed.err and not (tmp_path / "grid").exists()
