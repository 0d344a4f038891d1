"""The settings that differ, the spread over seeds, and the loss by position."""

import json

import pytest

from reloom import resources
from reloom.cli.main import main
from reloom.report.runs import differing_keys, group_numbers, groups_of, read_runs
from reloom.report.writing import as_text
from reloom.store import files
from reloom.store.results import PositionLosses, RangeLoss, write_positions
from tests.report.test_report import MARKUP, Page, panels, write_run


def seeds(folder, name, best_losses, gin):
    return [
        write_run(folder / f"{name}-{seed}", (9.0, loss), gin=f"run.seed = {seed}\nrun.steps = 200\n{gin}\n")
        for seed, loss in enumerate(best_losses)
    ]


def by_position(path, losses, step=200, tokens=5):
    ranges = [RangeLoss(8 * n, 8 * n + 8, tokens, loss, loss / 2) for n, loss in enumerate(losses)]
    write_positions(files.locate(path), PositionLosses(step, 16, ranges))
    return path


def test_seeds_are_pooled_and_settings_shown_as_text(tmp_path, capsys):
    runs = seeds(tmp_path, "a", [2.0, 4.0, 3.0], "data.system = '<b>x</b>\\x1b'")
    runs += seeds(tmp_path, "b", [3.5], f"data.system = {MARKUP!r}")
    assert main(["report", *runs, "-out", str(tmp_path / "r.html"), "-json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["runs"][3]["settings"] == {"run.seed": "0", "data.system": repr(MARKUP)}
    assert [(group["name"], group["seeds"]) for group in printed["groups"]] == [("a-*", 3), ("b-0", 1)]
    assert printed["groups"][0]["val_loss"] == {"mean": 3.0, "std": 1.0, "min": 2.0, "max": 4.0}
    page = Page(tmp_path / "r.html")
    assert {"1.5000 ± 0.5000", "1.0000 to 2.0000", "0, 1, 2", "'<b>x</b>\\x1b'"} <= set(page.texts)
    assert not page.tags & {"script", "img"} and "may be chance" in as_text(read_runs(runs))


def test_a_setting_that_one_run_lacks_counts_only_if_nothing_else_explains_it():
    lsh = {"run.model": "@A", "LSH.window": "4", "run.seed": "0"}
    assert differing_keys([lsh, {"run.model": "@B", "B.size": "2", "run.seed": "0"}]) == ["run.model"]
    assert differing_keys([lsh, lsh | {"LSH.new": "False"}]) == []
    assert differing_keys([lsh, lsh | {"LSH.new": "True"}]) == ["LSH.new"]
    other = lsh | {"run.seed": "1"}
    assert group_numbers([lsh, other | {"LSH.window": "8"}, other, lsh, {}, {}]) == [0, 1, 0, 2, 3, 4]


def test_a_dash_is_explained_where_there_is_one(tmp_path):
    bindings = ["block.norm = 'rms'", "block.norm = 'layer'", "block.bias = False"]
    runs = read_runs([write_run(tmp_path / str(n), gin=gin) for n, gin in enumerate(bindings)])
    assert "A dash marks" in as_text(runs) and "A dash marks" not in as_text(runs[:2])


def test_files_that_changed_under_one_name_are_not_seeds_of_one_run(tmp_path):
    runs = read_runs([write_run(tmp_path / val, gin=f"run.seed = {n}", val=val) for n, val in enumerate("xy")])
    assert len(groups_of(runs)) == 2 and "The validation data differ" in as_text(runs)


def test_a_group_is_not_named_by_a_pattern_that_fits_other_runs(tmp_path):
    paths = [write_run(tmp_path / f"r{n}", gin=f"run.seed = {n}\nrun.steps = {n // 2}") for n in range(4)]
    assert [group.name for group in groups_of(read_runs(paths))] == ["r0 + r1", "r2 + r3"]


def test_a_run_of_the_first_release_has_its_settings_and_time():
    (run,) = read_runs([str(resources.ROOT / "tests" / "fixtures" / "version_1" / "run")])
    assert run.settings["LSHBlock.n_hashes"] == "2" and run.summary().elapsed_seconds > 0


def test_positions_are_drawn_with_their_difference_from_the_first_run(tmp_path):
    paths = [by_position(write_run(tmp_path / n), losses) for n, losses in [("a", (4, 3)), ("b", (4.5, 2))]]
    runs = read_runs([*paths, write_run(tmp_path / "unscored")])
    losses, differences = panels(*paths, tmp_path / "unscored")[4:]
    assert [line.get_xydata().tolist() for line in losses.lines[::2]] == [[[8, 4], [16, 3]], [[8, 4.5], [16, 2]]]
    assert differences.lines[2].get_ydata().tolist() == [0.5, -1]
    assert "not in those panels: unscored." in as_text(runs) and "by position" not in as_text(runs[:2])


@pytest.mark.parametrize(("change", "note"), [({"step": 100}, "not from the best"), ({"tokens": 6}, "different data")])
def test_positions_that_do_not_compare_are_noted(tmp_path, change, note):
    paths = [by_position(write_run(tmp_path / "a"), (4, 3)), by_position(write_run(tmp_path / "b"), (4, 3), **change)]
    assert note in as_text(read_runs(paths))
