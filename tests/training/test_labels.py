"""A file of labels, from training with no flag to a predicted table."""

import csv
import json
import math
import random

import numpy as np
import pytest

import reloom
from reloom.api.flags import config_from
from reloom.cli.main import main
from reloom.config import layering
from reloom.data.examples import Conversation, Document
from reloom.data.labels import AnswerCounts, choices_of, count_answers
from reloom.errors import UserError
from reloom.evaluation.classes import calibrated, calibration_error, fit_calibration, score_classes
from reloom.generation.engine import Engine
from reloom.report.runs import read_runs
from reloom.store.results import read_classes
from reloom.store.run_data import locations_for, suited_to_labels
from tests.serving.servers import serving

# One label begins another, and all start alike.
WORDS = {
    "Meine Karte": ["bestellen", "Lieferung", "Plastik"],
    "Meine Karte verloren": ["weg", "gestohlen", "vermisst"],
    "Meine Gebühr 요금": ["Kosten", "teuer", "Preis"],
    "Meine Datei": ["Formel", "Tabelle", "Zelle"],
}
SMALL = [
    "run.learning_rate = 0.05",
    "sizes.d_model = 64",
    "NGrams.n_buckets = 512",
    "data.holdout = 0.2",
    "run.samples = 0",
]


def labelled(count, seed=0):
    draw = random.Random(seed)
    labels = draw.choices(list(WORDS), [8, 4, 2, 2], k=count)
    return [(f"Hallo, {draw.choice(WORDS[label])} Nr. {draw.randrange(1000)}", label) for label in labels]


def write_table(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return str(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    data = write_table(folder / "train.csv", [("Nachricht", "Thema"), *labelled(150)])
    reloom.train(
        folder / "run", train=data, columns="Nachricht,Thema", config="labels", steps=60, max_length=128, gin=SMALL
    )
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return reloom.load(run)


def choices(pairs, inherited=()):
    return choices_of([count_answers(map(Conversation, pairs))], inherited)


def test_a_short_list_of_answers_is_told_from_facts_and_from_text():
    numbered = [f"Question {n}" for n in range(40)]
    assert choices(labelled(100)) == tuple(sorted(WORDS))
    assert choices([(q, ["yes", "no", "yes", "no", "no "][n % 5]) for n, q in enumerate(numbered)]) == ("no", "yes")
    assert not choices([(q, q[-2:]) for q in numbered] * 12)  # Copies of an FAQ.
    assert not choices([(q, f"We are open from {n % 3} until noon each day.") for n, q in enumerate(numbered)])
    assert not choices([(q, "ok" if n > 5 else str(n)) for n, q in enumerate(numbered)])
    assert not choices([(q, "ok") for q in numbered])
    assert not choices_of([count_answers(map(Conversation, labelled(100))), count_answers([Document("A book.")])])


def test_the_sample_of_short_replies_is_no_list_of_labels_and_keeps_the_default_model():
    given = config_from({})
    default = layering.draft(given)
    assert suited_to_labels(default, given, locations_for(default, None)) is default
    assert choices_of([AnswerCounts({"It is red.": 9, "It is blue.": 9, "No": 9})]) == ()
    assert choices_of([AnswerCounts({"Yes.": 9, "No.": 9, "Not sure.": 9})]) == ("No.", "Not sure.", "Yes.")


def test_a_fine_tune_keeps_its_sources_labels_only_if_it_goes_on_with_them():
    assert choices([("a", "cat"), ("b", "cat"), ("c", "eel")], ("cat", "dog")) == ("cat", "dog", "eel")
    assert choices(labelled(100), ("cat", "dog")) == tuple(sorted(WORDS))
    assert not choices([("a", "Hello."), ("b", "Goodbye.")], ("cat", "dog"))


def test_labels_choose_their_preset_unless_the_command_describes_a_model(tmp_path, monkeypatch):
    from reloom.training.resolving import resolve

    monkeypatch.chdir(tmp_path)

    def settings(rows, **flags):
        data = write_table("train.csv", [("question", "answer"), *rows])
        spec = resolve(config_from({"train": [data], **flags})).spec
        return spec.model.name, spec.run.steps

    many = [(text * 10, label) for text, label in labelled(1000)]
    assert settings(labelled(100)) == ("NGrams", 150)
    assert settings(many) == ("NGrams", math.ceil(12 * sum(len(text) for text, _ in many) / 8192))
    assert settings(many, steps=7) == ("NGrams", 7)
    assert settings(many, gin=["sizes.n_layers = 2"])[0] == "FastReformer"
    assert settings([(text, text) for text, _ in many])[0] == "FastReformer"


def test_evaluate_predict_generate_and_chat_agree(model, tmp_path):
    texts, labels = zip(*labelled(8, seed=1), *((f"Hallo, {words[0]}", x) for x, words in WORDS.items()), strict=True)
    predictions = model.predict(texts)
    assert [prediction.text for prediction in predictions] == list(labels)
    assert [model.generate(texts[-3]).text, model.chat([{"role": "user", "content": texts[-4]}]).text] == [
        "Meine Karte verloren",
        "Meine Karte",
    ]
    wrong = [*labels[:-1], "Meine Karte"]
    figures = model.evaluate(
        write_table(tmp_path / "val.csv", [("question", "answer"), *zip(texts, wrong, strict=True)])
    )
    assert figures["exact_match"] == 11 / 12
    assert figures["confusions"] == [{"expected": "Meine Karte", "answer": "Meine Datei", "count": 1}]
    confidences = [prediction.confidence for prediction in predictions]
    assert figures["calibration_error"] == pytest.approx(calibration_error(confidences, [True] * 11 + [False]))
    (unsure,) = model.predict(["???"])
    assert unsure.text in WORDS
    assert unsure.confidence < min(confidences)


def test_other_constraints_displace_the_stored_choices(model):
    assert model.predict(["Hallo, weg"], choices=["Meine Karte", "x"])[0].text in ("Meine Karte", "x")
    assert model.predict(["Hallo, weg"], regex="[0-9]")[0].text.isdecimal()
    assert model.predict(["Hallo, weg"], choices=[])[0].text == "Meine Karte verloren"
    assert model.generate("Hallo, weg", temperature=50, seed=0).text in WORDS
    assert model.generate("Hallo, weg", temperature=50, seed=0, choices=[], max_tokens=8).text not in WORDS
    with pytest.raises(UserError, match="in brackets"):
        model.predict("Hallo")


def test_a_bundle_keeps_the_labels_the_columns_and_the_calibration(run, model, tmp_path):
    model.export(tmp_path / "bundle")
    template, classes = reloom.load(tmp_path / "bundle").loaded.template, read_classes(reloom.store.files.locate(run))
    assert (template.choices, template.columns) == (tuple(sorted(WORDS)), "Nachricht")
    assert template.sampling == {"temperature": 0}
    assert list(template.calibration) == classes["calibration"] != [1, 0]
    assert classes["macro_f1"] == read_runs([str(run)])[0].summary().macro_f1 == 1


def test_predict_gives_every_record_back_in_order_and_as_text(run, model, tmp_path, capsys):
    rows = [("id", "Nachricht", "prediction"), ("-1", "Hallo,\nweg", "@x"), ("2", "", "=1+1"), ("3", "+Preis", "")]
    source, out = write_table(tmp_path / "new.csv", rows), tmp_path / "out.csv"
    assert main(["predict", "-dir", str(run), source, "-out", str(out)]) == 0
    header, *written = csv.reader(out.open(encoding="utf-8", newline=""))
    assert header == [*rows[0], "prediction_2", "confidence_2"]
    assert [row[:4] for row in written] == [
        ["-1", "Hallo,\nweg", "'@x", "Meine Karte verloren"],
        ["2", "", "'=1+1", ""],
        ["3", "'+Preis", "", "Meine Gebühr 요금"],
    ]
    assert float(written[0][4]) == pytest.approx(model.predict(["Hallo,\nweg"])[0].confidence, abs=1e-4)
    for given, target in ((source, source), (str(out), str(out)), (str(out), source)):
        before = open(target, "rb").read()  # noqa: SIM115
        assert main(["predict", "-dir", str(run), given, "-out", target]) != 0
        assert open(target, "rb").read() == before  # noqa: SIM115
    capsys.readouterr()
    assert main(["generate", "-dir", str(run), "-prompts", source, "-json"]) == 0
    assert [x["prompt"] for x in json.loads(capsys.readouterr().out)["completions"]] == ["Hallo,\nweg", "+Preis"]


def test_the_server_answers_from_the_list_unless_a_request_says_otherwise(model):
    with serving(Engine(model.loaded, 1), template=model.loaded.template) as client:

        def answer(**options):
            messages = [{"role": "user", "content": "Hallo, weg Nr. 1"}]
            reply = client.post("/v1/chat/completions", json={"messages": messages, **options}).json()
            return reply["choices"][0]["message"]["content"]

        assert answer() == "Meine Karte verloren"
        assert answer(temperature=2, seed=0, logit_bias={5 + ord("x"): 100}) in WORDS
        assert answer(regex="[0-9]").isdecimal()


def test_the_figures_of_classes_are_right():
    figures = score_classes(["a", "a", "b", "c", "a"], ["a", "b", "b", "b", "b "])
    assert figures["by_class"]["b"] == {"precision": 1, "recall": 0.25, "f1": 0.4, "support": 4}
    assert figures["macro_f1"] == pytest.approx((0.5 + 0.4 + 0) / 3)
    assert figures["confusions"][0] == {"expected": "b", "answer": "a", "count": 2}


def test_calibration_mends_a_model_that_is_too_sure_and_heeds_few_answers_little():
    draw = np.random.default_rng(0)
    odds = draw.normal(1, 1.5, 4000)
    right, logprobs = draw.random(4000) < 1 / (1 + np.exp(-odds)), -np.logaddexp(0, -3 * odds)
    fitted = fit_calibration(logprobs[:2000], right[:2000])
    before, after = (calibration_error(calibrated(logprobs[2000:], x), right[2000:]) for x in ((), fitted))
    assert after < 0.04 < 0.1 < before
    assert calibrated([math.log(0.6)], fit_calibration([-0.01] * 3, [True] * 3))[0] == pytest.approx(0.6, abs=0.02)
