"""DPO, KTO, GRPO and distillation as users run them. test_trl.py holds their losses and gradients to TRL's."""

import dataclasses
import json
import math
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import reloom
from reloom.api.flags import config_from
from reloom.data.feedback import Piece
from reloom.data.tokenizer import SentencePieceTokenizer
from reloom.errors import UserError
from reloom.evaluation.preferences import answer_log_probs, layout_for, preference_accuracy
from reloom.generation.programs import Programs
from reloom.layers import Context
from reloom.report.ranking import Ranking
from reloom.report.runs import read_runs
from reloom.store.bundle import write_bundle
from reloom.store.loading import read_weights
from reloom.training import resolving
from reloom.training.plan import make_plan
from tests.faults.training import cluster_flags
from tests.formats.samples import command, foreign_model, refusal, tiny_bundle
from tests.parallel.processes import launcher
from tests.runs import read_metrics
from tests.tiny import FAMILIES, MODELS, lively_weights, tiny_config, tiny_model

pytestmark = pytest.mark.integration

PROMPTS = [f"number {n}" for n in range(20)]
DATA = {
    "dpo": [{"prompt": prompt, "chosen": "wove", "rejected": "quick threads"} for prompt in PROMPTS],
    "kto": [{"prompt": prompt, "completion": a, "label": a == "wove"} for prompt in PROMPTS for a in ("wove", "quick")],
    "grpo": [{"prompt": prompt, "below": 150} for prompt in PROMPTS],
    "distill": [{"prompt": prompt, "completion": "the weaver wove"} for prompt in PROMPTS],
}
FIGURES = {
    "dpo": "val_preference_accuracy",
    "kto": "val_preference_accuracy",
    "grpo": "val_reward",
    "distill": "val_kl",
}
REWARD = "def low(completion_ids, below, **_):\n    return [ids[0] < n for ids, n in zip(completion_ids, below)]\n"
ONE_LAYER = "sizes.n_layers = 1\n"
SETTINGS = ["run.samples = 0", "run.warmup_steps = 1", "run.learning_rate = 0.03", "run.report_every = 4"]
LORA = ["lora.rank = 2", "run.optimizer = @AdamW", "recompute.mixer = 'none'", "recompute.mlp = 'none'"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    stored = read_weights(tiny_bundle(folder / "random", "llama", extra=ONE_LAYER))
    table = np.array(stored.weights["tokens.embedding"])
    table[:, 0] = np.where(np.arange(len(table)) < 150, 0.7, -0.7)  # So that one feature says whether an id is low.
    table[:4, 0] = -0.3
    write_bundle(folder / "base", dataclasses.replace(stored, weights=stored.weights | {"tokens.embedding": table}))
    (folder / "rewards.py").write_text(REWARD)
    (folder / "student.gin").write_text(tiny_config("reformer", ONE_LAYER + "FastReformer.attention = ['lsh']"))
    for objective, records in DATA.items():
        (folder / f"{objective}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def options(objective, *gin, **changes):
    own = {
        "grpo": {"reward": "rewards.py:low", "gin": [*LORA, "GRPO.group_size = 4", "GRPO.max_tokens = 2"]},
        "distill": {"init_from": None, "teacher": "base", "config": "student.gin", "gin": []},
    }.get(objective, {"gin": LORA})
    common = {"init_from": "base", "train": f"{objective}.jsonl", "steps": 8, "eval_every": 4, "checkpoint_every": 4}
    return common | own | {"objective": objective, "batch_size": 4, "gin": [*SETTINGS, *own["gin"], *gin]} | changes


def as_arguments(flags):
    pairs = [("gin", binding) for binding in flags.pop("gin")] + list(flags.items())
    return ["train", *(word for name, value in pairs for word in (f"-{name}", str(value)))]


@pytest.fixture(scope="module")
def trained():
    runs = {}
    return lambda objective: (
        runs.get(objective) or runs.setdefault(objective, reloom.train(objective, **options(objective)))
    )


def assert_same_run(one, other):
    weights, others = (read_weights(folder, "latest").weights for folder in (one, other))
    assert weights.keys() == others.keys() and all(np.array_equal(x, others[name]) for name, x in weights.items())
    last, other_last = (read_metrics(folder)[-1] for folder in (one, other))
    assert all(x == other_last[key] for key, x in last.items() if key.startswith(("val_", "step")))


@pytest.mark.parametrize("objective", DATA)
def test_it_improves_its_own_figure_and_chooses_the_best_checkpoint_by_it(objective, trained):
    run, figure = trained(objective), FIGURES[objective]
    scores = {line["step"]: line[figure] for line in run.history if figure in line}
    best = (min if objective == "distill" else max)(reversed(scores), key=scores.get)
    assert run.metrics["best_step"] == read_weights(objective).step == best
    assert run.metrics[f"best_{figure}"] == scores[best]
    (reported,) = read_runs([objective])
    assert Ranking([reported]).comparison(reported).measure.key == figure
    assert getattr(reported.summary(), figure) == scores[best]
    assert (reported.record.judge is None) == (objective == "distill")
    first, last = run.history[0], run.history[-1]
    if objective == "distill":
        assert last["val_kl"] < 0.7 * first["train_kl"] and "val_bits_per_byte" in last
        assert read_weights(objective).tokenizer.fingerprint == read_weights("base").tokenizer.fingerprint
    elif objective == "grpo":
        assert last["train_reward"] > first["train_reward"] + 0.2 and scores[best] == 1
        assert first["train_no_signal"] < last["train_no_signal"] <= 1
    else:
        assert first["train_loss"] == pytest.approx(math.log(2) if objective == "dpo" else 0.5, abs=1e-4)
        assert run.metrics["base"][figure] == 0.5 and scores[best] == 1 and last["val_loss"] < first["train_loss"]


@pytest.mark.parametrize("objective", DATA)
def test_it_resumes_bit_for_bit_from_what_a_kill_leaves(objective, trained, tmp_path):
    killed = shutil.copytree(trained(objective).dir, tmp_path / "killed")
    shutil.rmtree(killed / "checkpoints" / "8")
    assert reloom.train(killed).step == 8
    assert_same_run(killed, objective)


KILLER = """
import os, pathlib, signal, time
from rewards import low as plain

def low(**columns):
    if (mark := pathlib.Path(os.environ.get("KILL_AFTER", "never"))).with_suffix(".orbax-checkpoint-tmp").exists():
        time.sleep(2)
    if mark.exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return plain(**columns)
"""


@pytest.mark.exhaustive
def test_sampling_resumes_bit_for_bit_after_a_real_kill(trained, home, tmp_path):
    (home / "killer.py").write_text(KILLER)
    flags = options("grpo", reward="killer.py:low", dir=tmp_path / "run")
    killing = os.environ | {"KILL_AFTER": str(tmp_path / "run" / "checkpoints" / "4")}
    done = subprocess.run([sys.executable, "-m", "reloom", *as_arguments(flags)], env=killing, capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert read_weights(tmp_path / "run", "latest").step == 4
    assert reloom.train(tmp_path / "run").step == 8
    assert_same_run(tmp_path / "run", trained("grpo").dir)


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_an_export_holds_the_trained_model_and_neither_reference_nor_teacher(objective, trained, tmp_path):
    model = trained(objective).model
    model.export(tmp_path / "bundle")
    exported = reloom.load(tmp_path / "bundle")
    assert exported.loaded.weights.keys() == exported.loaded.model.specs().keys()
    assert exported.score("number 1", "wove").loss == pytest.approx(model.score("number 1", "wove").loss, abs=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_it_learns_over_quantised_weights(objective, tmp_path):
    run = reloom.train(tmp_path / "run", **options(objective, quantize="int8"))
    assert run.metrics[f"best_{FIGURES[objective]}"] == 1


def test_evaluate_compares_with_the_model_before_tuning_on_any_file(trained, tmp_path):
    model = trained("dpo").model
    swapped = [record | {"chosen": record["rejected"], "rejected": record["chosen"]} for record in DATA["dpo"]]
    assert model.evaluate()["preference_accuracy"] == 1
    assert model.evaluate([*swapped[:3], DATA["dpo"][0]], batch_size=4)["preference_accuracy"] == 0.25
    assert "preference_accuracy" not in reloom.load("base").evaluate("dpo.jsonl", batch_size=4)


def test_a_reward_in_python_gets_trls_arguments_and_each_prompt_is_read_once(trained, tmp_path, monkeypatch):
    calls, reads, prefill = [], [], Programs.prefill
    monkeypatch.setattr(Programs, "prefill", lambda *given: reads.append(given[1]) or prefill(*given))

    def low(prompts, completions, completion_ids, below):
        calls.append((prompts, completions, len(reads)))
        return np.array([ids[0] for ids in completion_ids]) < below

    run = reloom.train(tmp_path / "run", **options("grpo", reward=low, steps=1))
    assert run.history[0]["train_reward"] == trained("grpo").history[0]["train_reward"]
    (_, _, before), (prompts, completions, after) = calls[1:3]  # The base model's evaluation comes first.
    assert len(prompts) == 16 and len(set(prompts) & set(PROMPTS)) == after - before == 4
    assert all(isinstance(text, str) for text in completions)
    with pytest.raises(UserError, match="reward=low"):
        reloom.train(run.dir, steps=9)
    talk = [{"prompt": [{"role": "user", "content": "Hi"}], "n": n} for n in (1, 2)]

    def of_turns(prompts, completions, n):
        assert prompts == [record["prompt"] for record in talk] and completions[0][0]["role"] == "assistant"
        return n

    assert run.model.evaluate(talk, reward=of_turns)["reward"] == 1.5


@pytest.mark.parametrize(
    ("fault", "failing_step", "message"),
    [
        (lambda count: 1 / 0, 2, r"ZeroDivisionError: division by zero \(.*test_feedback.py, line"),
        pytest.param(lambda count: ["1.0"] * count, 4, "gave '1.0' for an answer", marks=pytest.mark.exhaustive),
    ],
)
def test_a_reward_that_fails_saves_the_run_and_stops_it(fault, failing_step, message, trained, tmp_path):
    class Counting(reloom.Callback):
        step = 0

        def on_step(self, status, metrics):
            self.step = status.step

    def low(completion_ids, below):
        if seen.step >= failing_step:  # At step 4, that is in the evaluation.
            return fault(len(below))
        return [ids[0] < n for ids, n in zip(completion_ids, below, strict=True)]

    with pytest.raises(UserError, match=f"the reward low .*{message}"):
        reloom.train(tmp_path / "run", callbacks=[seen := Counting()], **options("grpo", reward=low))
    assert read_weights(tmp_path / "run", "latest").step == seen.step >= failing_step
    reloom.train(tmp_path / "run", reward="rewards.py:low")
    assert_same_run(tmp_path / "run", trained("grpo").dir)


@pytest.mark.parametrize("result", [None, 1.0, [1.0], [None, 1], [math.nan, 1], [[1], [2]], "11"])
def test_a_reward_must_give_a_finite_number_for_each_answer(result, trained):
    with pytest.raises(UserError, match="a finite number for each"):
        trained("grpo").model.evaluate(reward=lambda **_: result)


def test_a_stored_reward_runs_only_if_it_is_trusted(trained, home, tmp_path, capsys, monkeypatch):
    best = trained("grpo").metrics["best_val_reward"]
    assert command("evaluate", "-dir", "grpo")["reward"] == best
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "sent"))
    with open("rewards.py", "a") as file:
        file.write("open('ran', 'w').close()\n")
    for arguments in (["evaluate", "-dir", "grpo"], ["train", "-dir", "grpo", "-steps", 9]):
        assert "-trust_code" in refusal(capsys, *arguments) and not (tmp_path / "sent" / "ran").exists()
    assert "reward" not in command("evaluate", "-dir", "grpo", "-val", "distill.jsonl", "-batch_size", 4)
    assert command("evaluate", "-dir", "grpo", "-trust_code")["reward"] == best and (tmp_path / "sent" / "ran").exists()


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("dpo", {"train": "kto.jsonl"}, "needs a chosen and a rejected answer.*kto"),
        ("dpo", {"val": "distill.jsonl"}, "needs a chosen and a rejected answer"),
        ("kto", {"train": "distill.jsonl"}, "needs answers marked good or bad"),
        ("grpo", {"reward": None}, "has prompts with none"),
        ("grpo", {"reward": "rewards.py:high"}, "has no function high.*low"),
        ("grpo", {"reward": "gone.py:low"}, "does not exist"),
        ("distill", {"train": "grpo.jsonl"}, "no known context and response"),
        ("distill", {"teacher": None}, "needs a model to learn from"),
        ("dpo", {"teacher": "base"}, "is for `objective` distill"),
    ],
)
def test_it_is_refused_before_a_model_is_loaded(objective, changes, message, tmp_path, monkeypatch):
    monkeypatch.setattr(resolving, "read_source", None)
    monkeypatch.setattr(resolving, "Teacher", None)
    with pytest.raises(UserError, match=message):
        reloom.train(tmp_path / "run", **options(objective, **changes))


def test_a_run_keeps_its_objective_and_its_teacher_and_a_student_needs_the_teachers_tokens(trained, tmp_path):
    with pytest.raises(UserError, match=r"(?s)run.objective: was 'dpo', is now 'kto'.*init_from"):
        reloom.train(trained("dpo").dir, objective="kto")
    with pytest.raises(UserError, match="teacher: was 'Llama"):
        reloom.train(trained("distill").dir, teacher=tiny_bundle(tmp_path / "other", "llama", extra=ONE_LAYER, seed=1))
    foreign = tiny_bundle(tmp_path / "foreign", "llama", vocabulary=SentencePieceTokenizer(foreign_model()))
    with pytest.raises(UserError, match="has another tokenizer than the student"):
        reloom.train(tmp_path / "run", **options("distill", config=None, init_from=foreign))


def test_each_objective_has_defaults_of_its_own_under_the_users():
    def spec(objective, **flags):
        return resolving.resolve(config_from({"init_from": "base", "objective": objective, **flags})).spec

    sft, grpo = spec("sft").run, spec("grpo").run
    chosen = spec("dpo", gin=["run.steps = 7", "run.learning_rate = 0.5"]).run
    assert (grpo.steps, grpo.epochs, grpo.batch_size) == (100, None, 4) and grpo.learning_rate < sft.learning_rate
    assert (chosen.steps, chosen.epochs, chosen.learning_rate) == (7, None, 0.5)
    assert [make_plan(spec("dpo", gin=gin)).total_steps(4) for gin in ([], ["run.epochs = 2"])] == [20, 2]


OTHERS = [pytest.param(name, marks=pytest.mark.exhaustive) for name in [*MODELS, *FAMILIES] if name != "llama"]


@pytest.mark.parametrize("name", ["llama", *OTHERS])
def test_answers_that_share_a_row_or_a_prompt_score_as_they_do_alone(name):
    model = tiny_model(name, extra=ONE_LAYER * (name == "llama"))
    weights, layout = lively_weights(model), layout_for(model, 48, answers=2, sequences=2)
    prompt, answers = [1, 7, 8, 2], [[9, 10, 11, 3], [12, 3]]
    pieces = [Piece(prompt, answers[span]) for span, _ in layout.cut(len(prompt), list(map(len, answers)))]
    rows = layout.batch([[(0 if layout.packed else index, piece) for index, piece in enumerate(pieces)]], 0)
    found = jax.jit(lambda weights: answer_log_probs(model, weights, rows, layout, Context))(weights)
    tokens = np.array([np.pad(prompt + answer, (0, 44 - len(answer))) for answer in answers])
    alone = jax.nn.log_softmax(jax.jit(model.logits)(weights, tokens, np.array([4, 4])))
    expected = [np.asarray(alone)[row, 3 + np.arange(len(ids)), ids].sum() for row, ids in enumerate(answers)]
    np.testing.assert_allclose(found[0, :2], expected, rtol=1e-5)
    assert len(pieces) == 1 or name != "llama"


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", DATA)
@pytest.mark.parametrize("gin", [["mesh.fsdp = 2", "mesh.tensor = 2"], ["run.accumulate = 2", "mesh.tensor = 2"]])
def test_the_mesh_and_micro_batches_change_nothing(objective, gin, trained, tmp_path):
    history = reloom.train(tmp_path / "run", **options(objective, *gin)).history
    for line, expected in zip(history, trained(objective).history, strict=True):
        assert line["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
@pytest.mark.parametrize("name", ["reformer", "encoder_decoder", "trax_transformer"])
def test_a_model_from_scratch_learns_too(objective, name, tmp_path):
    (tmp_path / "model.gin").write_text(tiny_config(name, "tokenizer.vocab_size = 300"))
    gin = [*SETTINGS, "run.samples = 1", "GRPO.max_tokens = 2", "run.learning_rate = 0.01"]
    flags = options(objective, init_from=None, config=tmp_path / "model.gin") | {"gin": gin}
    assert reloom.train(tmp_path / "run", **flags).metrics[f"best_{FIGURES[objective]}"] == 1


@pytest.mark.exhaustive
def test_two_hosts_sample_and_learn_as_one_does(trained, home, tmp_path):
    def arguments(objective):
        return as_arguments(options(objective, "mesh.fsdp = 2", dir=tmp_path / objective))

    with launcher() as launch:
        commands = (json.dumps([arguments("grpo") + flags, arguments("kto")]) for flags in cluster_flags())
        for host in [launch("-m", "tests.parallel.commands", x, cwd=home, MOCK_BUCKET=str(tmp_path)) for x in commands]:
            host.assert_ends(0)
            assert json.loads(host.out.splitlines()[-1]) == [0, 0], host.err
    for objective in ("grpo", "kto"):
        for line, expected in zip(read_metrics(tmp_path / objective), trained(objective).history, strict=True):
            assert line["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=1e-3)


def test_single_answers_are_each_compared_with_all_of_the_other_kind():
    gains = np.array([3.0, 1.0, 2.0, 1.0, -1.0, 9.0])
    assert preference_accuracy(gains, np.array([1, 1, -1, -1, -1, 0]), is_paired=False) == 4.5 / 6
    assert preference_accuracy(gains, np.array([1, 1, 0, 1, 1, 0]), is_paired=False) == 3 / 4
