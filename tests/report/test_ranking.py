"""A report ranks only what can be compared, calls a tie a tie, and says what each run really used."""

import numpy as np
import pytest

from reloom import resources
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.evaluation.rewards import Reward
from reloom.report.figure import rows_of_panels
from reloom.report.ranking import Ranking
from reloom.report.runs import read_runs
from reloom.report.table import score_tables
from reloom.report.writing import as_json, as_text, write_report
from reloom.store import files
from reloom.store.results import write_classes
from reloom.store.stored import StoredWeights
from tests.report.test_comparing import by_position, seeds
from tests.report.test_report import MARKUP, Page, ranks, write_run
from tests.runs import PAIRS

FIXTURES = resources.ROOT / "tests" / "fixtures"


def judged(path, objective, gin="", judge=None, **scores):
    lines = [{"step": 10, "train_loss": 0.5, "train_reward": 0.1, "elapsed_seconds": 1.0, **scores}]
    return write_run(path, lines=lines, gin=f"run.objective = '{objective}'\n{gin}", judge=judge)


def bold(*paths):
    table = score_tables(Ranking(read_runs(paths)))[0]
    return [table.rows[row][column] for row, column in table.bold]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"val": "w"}, "The validation data differ"),
        ({"val": "w", "tokenizer": "two"}, "The validation data differ"),
        ({"kind": "text"}, "the kind of data"),
        ({"tokenizer": "two", "has_text": False}, "no record of the text"),
    ],
)
def test_runs_on_other_data_are_not_ranked(tmp_path, other, reason):
    paths = write_run(tmp_path / "a", (2.0,)), write_run(tmp_path / "b", (1.0,), **other)
    assert ranks(*paths) == [("A", None), ("B", None)] and not bold(*paths)
    assert reason in (text := as_text(read_runs(paths))) and "Best by" not in text


def test_each_set_has_its_own_winner_and_an_old_run_joins_by_its_tokens(tmp_path):
    given = [(3, {"has_text": False}), (1, {"val": "w"}), (4, {"tokenizer": "two"}), (2, {}), (5, {"val": "w"})]
    paths = [write_run(tmp_path / f"r{loss}", (loss,), **options) for loss, options in given]
    assert ranks(*paths) == [("A", 2), ("B", 1), ("A", 3), ("A", 1), ("B", 2)]
    assert bold(*paths) == ["r2", "1.0000", "r1", "0.5000"]


def test_a_tie_is_called_and_drawn_as_one(tmp_path):
    paths = [by_position(write_run(tmp_path / n, (x,)), (4, x)) for n, x in [("a", 2.0), ("b", 2.0001), ("c", 2.1)]]
    assert ranks(*paths) == [("A", 1), ("A", 1), ("A", 3)] and not bold(*paths)
    assert "A tie by bits per byte: a, b." in as_text(read_runs(paths))
    (validation, _), _, (_, difference) = rows_of_panels(read_runs(paths[:2]))
    assert all(0.0001 / (high - low) < 0.001 for low, high in (validation.limits, difference.limits))


def test_seeds_that_overlap_and_other_samples_of_the_data_tie(tmp_path):
    paths = seeds(tmp_path, "a", [2.0, 3.0], "run.batch_size = 1") + seeds(tmp_path, "b", [2.9, 4.0], "")
    assert {rank for _, rank in ranks(*paths)} == {1} and not bold(*paths)
    for rows, expected in [(8, 1), (800, 2)]:
        gin = f"run.eval_rows = {rows}\ndata.max_length = "
        paths = [write_run(tmp_path / f"{rows}-{n}", (x,), gin=f"{gin}{n}") for n, x in [(64, 2.0), (128, 2.03)]]
        assert ranks(*paths) == [("A", 1), ("A", expected)]


def test_a_run_that_held_nothing_out_is_not_ranked(tmp_path):
    paths = [write_run(tmp_path / n, (x,), train="v", gin="data.train = 'facts.csv'") for n, x in [("a", 1), ("b", 2)]]
    assert ranks(*paths) == [("A", None)] * 2 and "none was held out: a, b." in as_text(read_runs(paths))


def test_each_objective_is_ranked_by_its_own_measure_and_only_against_its_like(tmp_path):
    def dpo(name, accuracy, loss, source="base"):
        scores = {"val_preference_accuracy": accuracy, "val_loss": loss}
        return judged(tmp_path / name, "dpo", f"run.init_from = '{source}'", **scores)

    def grpo(name, reward, function):
        return judged(tmp_path / name, "grpo", f"run.reward = '{function}'", val_reward=reward)

    preferences = [dpo("a", 0.6, 0.1), dpo("b", 0.8, 0.6), dpo("c", 0.78, 0.5), dpo("d", 0.99, 0.1, "other")]
    assert ranks(*preferences) == [("A", 3), ("A", 1), ("A", 1), ("B", None)]
    rewards = [grpo("e", -3, "exact_match"), grpo("f", 2, "exact_match"), grpo("g", 9, "mine.py:f")]
    assert ranks(*rewards) == [("A", 2), ("A", 1), ("B", None)]
    assert ranks(*(grpo(f"h{n}", n, "<python>:<lambda>") for n in (2, 5))) == [("A", None), ("B", None)]
    runs = read_runs([write_run(tmp_path / "sft"), preferences[0], rewards[0]])
    assert [[curve.run.name for curve in row[0].curves] for row in rows_of_panels(runs)][::2] == [["sft"], ["a"], ["e"]]
    assert "Best by" not in as_text(runs) and "Best in" not in as_text(runs)


def test_an_edited_reward_or_a_retrained_start_is_another_measure(tmp_path):
    def reward(name, code):
        (file := tmp_path / "mine.py").write_text(f"def f(completions): return [{code}]")
        judge = Reward(f"{file}:f").fingerprint()
        return judged(tmp_path / name, "grpo", f"run.reward = '{file}:f'", judge, val_reward=code)

    def dpo(name, value):
        judge = StoredWeights({"w": np.full((2, 2), value)}, None, None).fingerprint()
        return judged(tmp_path / name, "dpo", "run.init_from = 'base'", judge, val_preference_accuracy=0.6)

    assert [own for own, _ in ranks(reward("a", 1), reward("b", 9), reward("c", 1))] == ["A", "B", "A"]
    assert [own for own, _ in ranks(dpo("d", 1), dpo("e", 2), dpo("f", 1))] == ["A", "B", "A"]


@pytest.mark.parametrize(("objective", "key"), [("grpo", "val_reward"), ("dpo", "val_preference_accuracy")])
def test_a_share_ties_by_the_examples_that_were_scored(tmp_path, objective, key):
    for rows, rank in [(16, 1), (400, 2)]:
        gin = f"run.eval_rows = {rows}\ndata.max_length = 64"
        paths = [judged(tmp_path / f"{rows}-{x}", objective, gin, **{key: x}) for x in (0.6, 0.5)]
        assert ranks(*paths) == [("A", 1), ("A", rank)]


def test_a_model_of_labels_that_was_rewarded_is_ranked_by_its_reward(tmp_path):
    paths = [judged(tmp_path / f"r{x}", "grpo", val_reward=x) for x in (0.9, 0.5)]
    for path in paths:
        write_classes(files.locate(path), {"step": 10, "macro_f1": float(path[-3:]), "by_class": {}, "confusions": []})
    assert bold(*paths) == ["r0.9", "0.9000"]


def test_students_are_ranked_by_kl_unless_another_run_has_none(tmp_path):
    paths = [
        judged(tmp_path / name, "distill", val_kl=kl, val_loss=2 * bits, val_bits_per_byte=bits)
        for name, kl, bits in [("a", 0.2, 2.0), ("b", 0.4, 1.5)]
    ]
    assert ranks(*paths) == [("A", 1), ("A", 2)]
    assert ranks(*paths, write_run(tmp_path / "c")) == [("A", 3), ("A", 2), ("A", 1)]


def test_models_of_labels_are_ranked_by_macro_f1_and_show_their_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.report.writing.rows_of_panels", lambda runs: [])
    for name, loss, f1 in [("a", 1.0, 0.6), ("b", 2.0, 0.9)]:
        by_class = {MARKUP: {"precision": 1, "recall": 0.5, "f1": f1, "support": 1234}}
        confusions = [{"expected": MARKUP, "answer": "refund", "count": 617}]
        figures = {"step": 100, "macro_f1": f1, "by_class": by_class, "confusions": confusions}
        write_classes(files.locate(write_run(tmp_path / name, (loss,))), figures)
    write_report(read_runs([str(tmp_path / "a"), str(tmp_path / "b")]), str(tmp_path / "r.html"))
    page = Page(tmp_path / "r.html")
    assert {"Best by macro F1: b.", MARKUP, "1,234", "refund", "617"} <= set(page.texts) and "script" not in page.tags


@pytest.mark.parametrize(("version", "val", "source"), [(1, ["pairs.tsv"], None), (2, [], "bundle"), (3, [], "bundle")])
def test_what_a_run_used_is_shown_for_every_format(version, val, source):
    (run,) = read_runs([str(FIXTURES / f"version_{version}" / "run")])
    used = run.used()
    assert (used.vocab_size, used.val, used.init_from, used.val_examples) == (300, val, source, 40 if val else 4)


def test_settings_that_had_no_effect_are_not_shown(tmp_path):
    imported = "tokenizer.model = 'theirs.model'\ntokenizer.kind = 'unigram'\nrun.minutes = 1\nrun.steps = 1000"
    paths = [*(str(FIXTURES / f"version_{n}" / "run") for n in (1, 2)), write_run(tmp_path / "a", gin=imported)]
    old, tuned, default = (run["settings"] for run in as_json(read_runs(paths))["runs"])
    assert (old["data.val"], tuned["data.val"]) == ("['pairs.tsv']", "held out")
    assert (default["data.train"], default["run.steps"]) == ("['data/context-train.txt']", None)
    assert (old["tokenizer.kind"], tuned["tokenizer.kind"], default["tokenizer.kind"]) == ("'bpe'", None, None)
    assert "2048" not in (text := as_text(read_runs(paths))) and "2,048" not in text


def test_a_texts_fingerprint_follows_neither_the_tokenizer_nor_the_framing(tmp_path):
    def held_out(pairs, vocab_size, **options):
        (path := tmp_path / "pairs.tsv").write_text("".join(f"{asked}\t{said}\n" for asked, said in pairs))
        data = DataOptions(str(path), holdout=0.5, **options)
        return prepare(data, TokenizerOptions(vocab_size), tmp_path / "cache").val

    first, other_tokens, framed = held_out(PAIRS, 270), held_out(PAIRS, 300), held_out(PAIRS, 300, system="Count.")
    assert len({first.fingerprint, other_tokens.fingerprint, framed.fingerprint}) == 3
    assert first.text_fingerprint == other_tokens.text_fingerprint == framed.text_fingerprint
    edited = held_out([(asked, said.replace("is", "IS")) for asked, said in PAIRS], 270)
    assert edited.text_fingerprint != first.text_fingerprint
