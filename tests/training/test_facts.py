"""A short FAQ: what counts as one, and how it is drilled."""

import shutil

import jax
import numpy as np
import pytest

from reloom.cli.main import main
from reloom.config.layering import load_config
from reloom.data.answers import cache_of
from reloom.data.examples import Conversation
from reloom.data.facts import Drill, general_questions, is_faq
from reloom.data.notes import Notes
from reloom.data.rewording import Reworder
from reloom.errors import UserError
from reloom.layers.base import Context
from reloom.store.loading import read_weights
from reloom.training.facts import Rehearse
from reloom.training.resolving import resolve
from tests.runs import train_tiny
from tests.tiny import lively_weights, tiny_model

FAQ = [
    ("How much is a small tea?", "2 euros."),
    ("How much is a large tea?", "3 euros."),
    ("When do you open?", "At nine."),
    ("Can I bring my dog?", "Gladly."),
    ("Where is the exit?", "Left."),
    ("Who bakes the cakes?", "Ines."),
]


def write(path, pairs):
    path.write_text("".join(f"{question}\t{answer}\n" for question, answer in pairs))
    return str(path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With a system turn for examples to share."""
    folder, gin = tmp_path_factory.mktemp("source") / "run", "data.max_length = 256"
    return train_tiny(folder, "llama", "-steps", 1, "-system", "Hi", pairs=FAQ + general_questions()[0], gin=gin)


def drill_of(source, folder, pairs=FAQ, length=256, rewording=0.0, replay=0.3, can_share=True):
    template = read_weights(source).template
    examples = [x for pair in pairs for x in template.adapt(Conversation(pair), Notes())]
    return Drill(cache_of(examples, template, folder, pairs), length, rewording, replay, can_share), template


def examples_in(drill, batch, row=0):
    """The place, the whole ids and the mask of each."""
    shared, starts = drill.shared, np.flatnonzero(batch.positions[row] == drill.shared)
    for start, end in zip(starts, [*starts[1:], drill.length], strict=True):
        if (scored := np.flatnonzero(batch.mask[row, start:end])).size:
            end = start + scored[-1] + 1
            ids = np.r_[batch.inputs[row, :shared], batch.inputs[row, start:end], batch.targets[row, end - 1]]
            yield start, ids, np.r_[np.zeros(shared), batch.mask[row, start:end]] > 0


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        (FAQ, True),
        (FAQ * 5, True),  # Copies are no other wordings.
        ([("营业时间是几点？", "九点"), ("Address", "Left")], True),
        ([(f"{question} {n}", answer) for n in range(3) for question, answer in FAQ], True),
        ([(f"{question} {n}", answer) for n in range(4) for question, answer in FAQ], False),
        ([(f"Number {n}?", str(n)) for n in range(501)], False),
        ([(f"Translate {n}.", str(n)) for n in range(40)], False),
        ([("A long problem. " * 10 + question, answer) for question, answer in FAQ], False),
        ([(question, answer * 100) for question, answer in FAQ], False),
        ([], False),
    ],
)
def test_an_faq_is_a_few_short_questions_with_answers_of_their_own(pairs, expected):
    assert is_faq(pairs) is expected


def test_a_rewording_keeps_what_tells_its_question_from_the_others():
    pairs = [*FAQ, ("?", "Pardon?"), ("営業時間は？", "九時")]
    reworder = Reworder(pairs, [question for question, _ in general_questions()[0]])
    drawn = [[reworder.reword(row, np.random.RandomState(seed)) for seed in range(50)] for row in range(len(pairs))]
    assert len(set(drawn[0])) > 40 and set(drawn[6]) == {"?"}
    assert all("small" in text.lower() or "2" in text for text in drawn[0])
    assert all("営業時間は" in text or "九時" in text for text in drawn[7])


def test_an_epoch_teaches_every_fact_whole_and_a_sequence_depends_on_its_number_alone(source, tmp_path):
    pairs = [*FAQ, ("Why?", "Because it is so. " * 7), *((f"Room {n}?", f"Floor {n}.") for n in range(30))]
    drill, template = drill_of(source, tmp_path, pairs)
    batch = drill.shuffled(0, 0, 2 * len(drill))
    found = [
        (start >= drill.replayed, *x) for row in range(2 * len(drill)) for start, *x in examples_in(drill, batch, row)
    ]
    taught = {tuple(ids) for is_fact, ids, _ in found if is_fact}
    assert len(drill) > 1 and taught == {tuple(template.encode(Conversation(pair).messages).ids) for pair in pairs}
    replayed = [template.spelt(ids) for is_fact, ids, _ in found if not is_fact]
    assert replayed and not any(question in text for text in replayed for question, _ in general_questions()[1])
    noisy = drill_of(source, tmp_path, pairs, rewording=0.9)[0]
    assert all(map(np.array_equal, (x[2:] for x in noisy.shuffled(0, 5, 3)), noisy.shuffled(0, 7, 1)))
    assert not np.array_equal(noisy.shuffled(0, 0, 1).inputs, batch.inputs[:1])
    with pytest.raises(UserError, match=r"-max_length \d+ or more") as refusal:
        drill_of(source, tmp_path, pairs, length=48)
    drill_of(source, tmp_path, pairs, length=int(str(refusal.value).split("-max_length ")[1].split()[0]))


@pytest.mark.parametrize("can_share", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_loss_is_that_of_each_example_alone_and_the_divergence_from_the_base(source, tmp_path, can_share):
    drill, _ = drill_of(source, tmp_path, rewording=0.5, replay=0.4, can_share=can_share)
    assert bool(drill.shared) is can_share
    model = tiny_model("llama", 300, "lora.rank = 2\ndata.max_length = 256\n")
    weights, batch = lively_weights(model), drill.shuffled(0, 0, 1)
    plain = {name: x * (not name.endswith("lora_b")) for name, x in weights.items()}
    total, sums = jax.jit(lambda w, batch: Rehearse(drill=drill).loss(model, w, batch, Context, 1.0))(weights, batch)
    log_probs, loss, kl = jax.jit(lambda w, ids: jax.nn.log_softmax(model.logits(w, ids))[0]), 0, 0
    for start, ids, scored in examples_in(drill, batch):
        padded = np.pad(ids, (0, 128 - len(ids)))[None]
        own, base = (np.asarray(log_probs(w, padded))[: len(scored)][scored] for w in (weights, plain))
        if start >= drill.replayed:
            loss -= own[np.arange(len(own)), ids[1:][scored]].sum()
        else:
            kl += np.sum(np.exp(base) * (base - own))
    assert kl > 0.1 and (sums["loss"], total - sums["loss"]) == pytest.approx((loss, kl), rel=1e-3)


def test_the_defaults_follow_the_data_and_leave_the_users_choices(source, tmp_path):
    def settings(pairs=FAQ, config=None, **given):
        flags = {"run.init_from": str(source), "data.train": write(tmp_path / "faq.tsv", pairs)}
        flags |= {key.replace("_", ".", 1): value for key, value in given.items()}
        spec = resolve(load_config(config, flags={key: x for key, x in flags.items() if x is not None})).spec
        return spec.run.replay > 0, spec.data.holdout, spec.length

    drilled, ordinary = (True, 0, "run.epochs = 24"), (False, 0.05, "run.epochs = 3")
    assert settings() == settings(config="facts", data_max_length=256) == drilled
    assert settings(data_val=write(tmp_path / "reworded.tsv", [("Is there a baker?", "Ines.")])) == drilled
    assert settings(data_val=write(tmp_path / "other.tsv", [("Is there a baker?", "No.")])) == ordinary
    assert settings(config="lora", data_max_length=256) == ordinary
    assert settings(data_holdout=0.05) == settings([("Hello", "Hi")]) == ordinary
    assert settings(run_steps=7) == (True, 0, "run.steps = 7")
    assert settings(run_minutes=2) == (True, 0, "run.minutes = 2")
    assert settings(data_max_length=16) == (False, 0, "run.epochs = 3")
    assert settings(run_init_from=None) == (False, 0, "run.steps = 400")


def test_an_faq_is_drilled_unasked_and_resumes_exactly(source, tmp_path, capsys):
    whole, cut, data = tmp_path / "whole", tmp_path / "cut", write(tmp_path / "faq.tsv", FAQ * 2)
    flags = "-steps", "3", "-checkpoint_every", "2", "-gin", "run.samples = 0", "-max_length", "128"
    assert main(["train", "-init_from", str(source), "-train", data, "-dir", str(whole), *flags]) == 0
    printed = capsys.readouterr().err
    assert "preset facts" in printed and "Held out" not in printed
    shutil.rmtree(shutil.copytree(whole, cut) / "checkpoints" / "3")
    assert main(["train", "-dir", str(cut)]) == 0
    assert "from step 2" in capsys.readouterr().err
    one, other = (read_weights(folder, "latest").weights for folder in (whole, cut))
    assert all(np.array_equal(one[name], other[name]) for name in one)
    assert np.any(one["blocks.1.mlp.down.lora_b"])
