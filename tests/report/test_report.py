import json
import math
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from matplotlib.figure import Figure

from reloom.cli.main import main
from reloom.config.spec import RunSpec
from reloom.config.statements import parse_saved
from reloom.data.templates import plain_template
from reloom.report.figure import draw_panel, pen, rows_of_panels
from reloom.report.runs import read_runs, short_names
from reloom.report.table import duration
from reloom.report.writing import as_json, as_text
from reloom.store.run_folder import RunFolder, RunRecord

MARKUP = '<script>alert("x")</script></td><img src=x onerror=alert(1)> &amp; 안녕 🙂'


class FileTokenizer:
    def files(self):
        return {"bpe.model": b"a report never reads it"}


def write_run(
    path,
    losses=(4.0, 2.0, 3.0),
    tokenizer="one",
    bits_per_nat=0.5,
    kind="pairs",
    lines=None,
    gin="",
    val="v",
    train="t",
    has_text=True,
    judge=None,
):
    """A run that reports at step 1, then evaluates every 100 steps. `val` and `train` stand for texts."""
    folder, texts = RunFolder(path), {"validation data": val, "training data": train}
    facts = {name: f"400 examples, 9,000 tokens ({text} in {tokenizer})" for name, text in texts.items()}
    record = RunRecord(facts, kind, "GPT2", 12345, tokenizer, validation_text=val if has_text else None, judge=judge)
    folder.write_run(RunSpec(parse_saved(gin), Path.cwd()), record, plain_template(kind, FileTokenizer()))
    if lines is None:
        lines = [{"step": 1, "train_loss": 9.0, "tokens_per_second": 1.0, "elapsed_seconds": 5.0}]
        for count, loss in enumerate(losses, 1):
            figures = {
                "train_loss": 4 / count,
                "tokens_per_second": 1000.0 * count,
                "elapsed_seconds": 5.0 + 10 * count,
            }
            scores = {"val_loss": loss, "val_bits_per_byte": loss * bits_per_nat, "val_accuracy": 1 / loss}
            lines.append({"step": 100 * count, **figures, **scores})
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def panels(*paths):
    drawn = []
    for row in rows_of_panels(read_runs(paths)):
        for panel in row:
            drawn.append(Figure().add_subplot())
            draw_panel(drawn[-1], panel)
    return drawn


def ranks(*paths):
    return [(run["set"], run["rank"]) for run in as_json(read_runs(paths))["runs"]]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_json_gives_size_speed_and_best_score(tmp_path, capsys):
    out = tmp_path / "new" / "report.html"
    assert main(["report", write_run(tmp_path / "a"), "-out", str(out), "-json"]) == 0
    size = {"name": "a", "model": "GPT2", "parameters": 12345, "steps": 300}
    best = {"best_step": 200, "val_loss": 2.0, "val_bits_per_byte": 1.0, "val_accuracy": 0.5}
    run = {**size, "elapsed_seconds": 35.0, "tokens_per_second": 2000.0, **best}
    run |= {"settings": {}, "by_position": None, "leaks": False, "set": "A", "rank": None}
    printed = json.loads(capsys.readouterr().out)
    assert [group["runs"] for group in printed.pop("groups")] == [["a"]]
    assert run.items() <= printed.pop("runs")[0].items() and printed == {"out": str(out), "same_tokenizer": True}
    assert {"12,345", "2,000", "1.0000", "50.0%"} <= set(Page(out).texts)


def test_page_is_self_contained_and_shows_names_and_samples_as_text(tmp_path):
    folder = tmp_path / "<u>name"
    write_run(folder)
    sample = {"context": f"1{MARKUP}", "model": f"2{MARKUP}", "expected": f"3{MARKUP}"}
    (folder / "samples.json").write_text(json.dumps([sample]))
    assert main(["report", "-dir", str(folder), "-out", str(tmp_path / "r.html")]) == 0
    page = Page(tmp_path / "r.html")
    assert {*sample.values(), "<u>name"} <= set(page.texts)
    assert "figure" in page.tags and not page.tags & {"script", "img", "link", "u"}
    assert page.links and all(link.startswith("#") for link in page.links)


def test_picture_shows_every_run_and_loads_no_jax(tmp_path):
    runs = [write_run(tmp_path / r"a$\oops$"), write_run(tmp_path / "b", (3.5, 3.0, 2.5))]
    code = (
        "import sys; from reloom.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'jax', 'trax', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "report", *runs, "-out", tmp_path / "r.PNG"], check=True, timeout=120)
    pixels = matplotlib.image.imread(tmp_path / "r.PNG")[..., :3]
    curves = pixels[len(pixels) // 2 :]
    counts = [(abs(curves - matplotlib.colors.to_rgb(pen(index)[0])).max(-1) < 0.01).sum() for index in range(3)]
    assert min(counts[:2]) > 1000 and counts[2] == 0


def test_curves_are_against_steps_and_time(tmp_path):
    val_steps, val_time, train_steps, train_time = panels(write_run(tmp_path / "a"))
    assert val_steps.get_ylabel() == "loss, nats per token"
    assert val_steps.lines[0].get_xydata().tolist() == [[100, 4], [200, 2], [300, 3]]
    assert val_steps.lines[1].get_xydata().tolist() == [[200, 2]]
    assert val_time.lines[0].get_xdata().tolist() == [15, 25, 35]
    assert train_steps.lines[0].get_ydata().tolist() == [9, 4, 2, 4 / 3]
    assert train_time.get_xlabel() == "seconds"
    low, high = train_steps.get_ylim()
    assert low < 4 / 3 and np.interp(15, [1, 100], [9, 4]) < high < 9  # Only the first 15 steps may be left out.


def test_runs_with_different_tokenizers_compare_by_bits_a_byte(tmp_path):
    lower_loss = write_run(tmp_path / "a", (2.0,), "small", bits_per_nat=1.0)
    fewer_bits = write_run(tmp_path / "b", (4.0,), "large", bits_per_nat=0.25)
    validation, _, training, _ = panels(lower_loss, fewer_bits)
    assert validation.get_ylabel() == "bits per byte"
    assert [line.get_ydata().tolist() for line in validation.lines[::2]] == [[2.0], [1.0]]
    assert [line.get_ydata().tolist() for line in training.lines[::2]] == [[9, 4], [2.25, 1]]
    assert ranks(lower_loss, fewer_bits) == [("A", 2), ("A", 1)]
    assert "tokenizers differ" in as_text(read_runs([lower_loss, fewer_bits]))


def test_a_long_run_is_averaged_and_timed_in_hours(tmp_path):
    lines = [{"step": n, "train_loss": 2 + n % 2, "elapsed_seconds": 10 * n} for n in range(1, 6001)]
    training = panels(write_run(tmp_path / "a", lines=lines))[1]
    assert np.array_equal(training.lines[0].get_ydata(), np.full(300, 2.5))
    assert training.get_xlabel() == "hours"


@pytest.mark.parametrize("suffix", ["html", "png"])
def test_unfinished_and_damaged_runs_still_report(tmp_path, capsys, suffix):
    young = write_run(tmp_path / "young", lines=[{"step": 1, "train_loss": 5.0}], tokenizer="two", kind="text")
    diverged = write_run(tmp_path / "diverged", lines=[{"step": 1, "train_loss": math.nan, "val_loss": None}])
    with open(tmp_path / "young" / "metrics.jsonl", "a") as file:
        file.write('{"step": 2, "train_lo')
    (tmp_path / "young" / "samples.json").write_text('[{"context"')
    (tmp_path / "notes.txt").write_text("")
    others = [write_run(tmp_path / "fresh", lines=[]), str(tmp_path / "notes.txt")]
    assert main(["report", young, diverged, young, *others, "-out", str(tmp_path / f"r.{suffix}")]) == 0
    printed = capsys.readouterr()
    assert printed.out.partition("\n\n")[0].count("\nyoung ") == 1
    assert "not been evaluated" in printed.out and "do not compare" in printed.out
    assert all(said in printed.err for said in ("no step yet", "notes.txt is not a run", "not a list of samples"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "train does not exist"),
        (["a", "typo"], "typo does not exist"),
        (["."], "not a run folder"),
        (["bundle"], "is a bundle"),
        (["a", "-max_length", "64"], "for -by_position"),
        (["a", "-out", "r.pdf"], "End it in .html or .png"),
        (["a", "-out", "folder.png"], "is a folder"),
        (["a", "-out", "a/run.json/r.html"], "where a folder is needed"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a")
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle" / "manifest.json").write_text('{"format": "reloom-bundle"}')
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not [path for path in tmp_path.iterdir() if path.is_file()]


def test_names_are_as_short_as_tells_them_apart():
    paths = ["/x/a/train", "/x/b/train", "/x/gpt2", "/b/train"]
    assert short_names(paths) == ["a/train", "x/b/train", "gpt2", "/b/train"]


def test_durations():
    assert list(map(duration, [None, 3.14, 59.99, 3599.9, 90000])) == [
        "-",
        "3.1 s",
        "1 min 00 s",
        "1 h 00 min",
        "25 h 00 min",
    ]
