"""Did it work? `evaluate -answers`, and the end of a fine-tune."""

import json
import runpy
import shutil
import sys

import jax
import pytest
import sacrebleu

import reloom
from reloom import resources
from reloom.cli.main import main
from reloom.data.answers import cache_of
from reloom.data.examples import Conversation
from reloom.errors import UserError
from reloom.evaluation.checkup import Checkup
from reloom.parallel.sharding import make_mesh
from reloom.store.loading import load_model

QUESTIONS = [f"Capital of {country}?" for country in ("France", "Japan", "Kenya", "Peru")]
HALF_RIGHT = list(zip(QUESTIONS, ["Paris", "Kyoto", "Nairobi", "Lima, 리마"], strict=True))


@pytest.fixture(scope="module")
def bot(tmp_path_factory):
    """The manual's example, which learns four answers."""
    folder = tmp_path_factory.mktemp("example") / "bot"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train_in_python.py", str(folder)])
        return runpy.run_path(str(resources.ROOT / "docs" / "examples" / "train_in_python.py"))["run"]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.integration
def test_the_manuals_example_learns_stops_and_exports(bot):
    assert bot.step < 500 and not bot.finished
    assert reloom.load(f"{bot.dir}-bundle").chat([{"role": "user", "content": QUESTIONS[3]}], top_k=1).text == "Lima"
    figures = bot.model.evaluate(answers=True)
    assert (figures["exact_match"], figures["chrf"]) == (1, 100)


def test_answers_are_scored_and_written_in_the_datas_order(bot, tmp_path, capsys):
    val, out = tmp_path / "val.tsv", tmp_path / "new" / "answers.jsonl"
    val.write_text("".join(f"{question}\t{city}\n" for question, city in HALF_RIGHT * 10))
    command = ["evaluate", "-dir", bot.dir, "-val", str(val), "-answers", "-out", str(out)]
    assert main([*command, "-json"]) == 0
    figures, given = json.loads(capsys.readouterr().out), ["Paris", "Tokyo", "Nairobi", "Lima"] * 10
    assert [(line["context"], line["expected"]) for line in read_lines(out)] == HALF_RIGHT * 10
    assert [line["answer"] for line in read_lines(out)] == given
    assert figures["exact_match"] == 0.5
    assert figures["chrf"] == sacrebleu.corpus_chrf(given, [[city for _, city in HALF_RIGHT * 10]]).score
    assert main([*command, "-limit", "4"]) == 0
    assert "next-token accuracy" in capsys.readouterr().out
    assert [line["context"] for line in read_lines(out)] == [QUESTIONS[0], QUESTIONS[2]] * 2


def test_a_limit_applies_to_every_figure(bot):
    assert bot.model.evaluate(HALF_RIGHT, limit=2, answers=True) == bot.model.evaluate(HALF_RIGHT[::2], answers=True)
    assert bot.model.evaluate(HALF_RIGHT, limit=99) == bot.model.evaluate(HALF_RIGHT)
    texts = [{"text": question} for question in QUESTIONS]
    assert bot.model.evaluate(texts, limit=2) == bot.model.evaluate(texts[::2])
    with pytest.raises(UserError, match="pairs or conversations"):
        bot.model.evaluate(texts, answers=True)


def test_every_answer_of_a_conversation_follows_the_real_turns_before_it(bot, tmp_path):
    turns = [("user", "Hi"), ("assistant", "Yes?"), ("user", "Peru?"), ("assistant", "Lima")]
    messages = [{"role": role, "content": content} for role, content in turns]
    bot.model.evaluate([messages], out=tmp_path / "out")
    model = reloom.load(bot.dir, history=2)  # It trained on lone questions.
    assert [(line["expected"], line["answer"]) for line in read_lines(tmp_path / "out")] == [
        (messages[place]["content"], model.chat(messages[:place], temperature=0).text) for place in (1, 3)
    ]


@pytest.mark.parametrize("content", [b"a\tb\n", b'{"context": "a", "expected": "b", "answer": "c"}\n', b"\xff", b"[]"])
def test_out_never_replaces_another_file(bot, tmp_path, content):
    (tmp_path / "mine").write_bytes(content)
    (tmp_path / "link").symlink_to("mine")
    for out in (tmp_path / "mine", tmp_path / "link", tmp_path):
        with pytest.raises(UserError, match="another name"):
            bot.model.evaluate(out=out)
    assert (tmp_path / "mine").read_bytes() == content


def test_a_checkup_counts_what_greedy_decoding_answers_and_finds_no_drift_in_the_same_weights(bot, tmp_path):
    loaded = load_model(bot.dir)
    cache = cache_of(map(Conversation, HALF_RIGHT), loaded.template, tmp_path, "half")
    checkup = Checkup(loaded.model, cache, 32, make_mesh(devices=jax.devices()[:1]), "float32")
    assert checkup.answered(loaded.weights) == {"train_answered": 2, "train_asked": 4}
    assert checkup.drift(loaded.weights, checkup.general_choices(loaded.weights)) == {"drift": 0}


class StopAtOnce(reloom.Callback):
    def on_report(self, status, metrics):
        status.stop()


def test_a_fine_tune_ends_beside_its_base_even_after_a_resume_without_it(bot, tmp_path, capsys):
    source, tuned = shutil.copytree(f"{bot.dir}-bundle", tmp_path / "source"), tmp_path / "tuned"
    pairs = [(question, "Paris") for question in QUESTIONS]
    gin = ["run.learning_rate = 0.02", "run.warmup_steps = 2"]
    flags = {"train": pairs, "val": pairs, "steps": 30, "max_length": 32, "gin": gin}
    reloom.train(tuned, init_from=source, callbacks=[StopAtOnce()], **flags)
    shutil.rmtree(source)
    run = reloom.train(tuned, init_from=source, **flags)
    for side, model in (("base", bot.model), ("tuned", run.model)):
        assert run.metrics[side]["val_loss"] == pytest.approx(model.evaluate(pairs)["loss"], rel=1e-3)
    assert [sample["base"] for sample in run.metrics["samples"]] == ["Paris", "Tokyo", "Nairobi", "Lima"]
    assert [sample["model"] for sample in run.metrics["samples"]] == ["Paris"] * 4
    assert (run.metrics["train_answered"], run.metrics["train_asked"]) == (4, 4) and run.metrics["drift"] > 0.1
    assert main(["train", "-dir", str(tuned), "-config", str(tuned / "config.gin")]) == 0
    printed = capsys.readouterr().out
    assert "4 of 4 training answers" in printed and f"{run.metrics['drift']:.0%} of its next tokens" in printed
    assert "Base:     Tokyo\nTuned:    Paris" in printed
    assert f"{run.metrics['base']['val_loss']:>10.4f}{run.metrics['tuned']['val_loss']:>10.4f}" in printed


def test_a_costly_base_is_compared_on_an_excerpt_and_the_checkpoint_is_chosen_on_everything(bot, tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.evaluation.loss._EXCERPT_FLOPS", 1)
    pairs = [(f"{question} {number}", "Paris") for number in range(24) for question in QUESTIONS]
    flags = {"steps": 1, "max_length": 32, "batch_size": 4, "gin": ["run.learning_rate = 1e-12", "run.samples = 0"]}
    metrics = reloom.train(tmp_path, init_from=f"{bot.dir}-bundle", train=pairs, val=pairs, **flags).metrics
    assert 0 < metrics["compared_share"] < 0.6
    assert metrics["tuned"] == pytest.approx(metrics["base"])
    assert metrics["val_loss"] == pytest.approx(bot.model.evaluate(pairs)["loss"], rel=1e-3)
    assert metrics["val_loss"] != pytest.approx(metrics["base"]["val_loss"], rel=1e-3)
