"""A run goes on from its saved settings, and never passes for a run of other ones."""

import functools
import http.server
import shutil
import sys
import threading
from pathlib import Path

import pytest

from reloom import resources
from reloom.config.layering import draft, load_config
from reloom.errors import UserError
from reloom.store.run_folder import RunFolder
from reloom.training.resolving import resolve
from tests.faults.commands import CONFIG, edit, reloom, train, write_pairs
from tests.fixtures import observing
from tests.runs import PAIRS, read_metrics
from tests.store.samples import contents

pytestmark = pytest.mark.integration

DATA = "-train", "pairs.tsv", "-val", "val.tsv"
BLOCK = """
import pathlib

import gin
from trax import layers as tl

pathlib.Path(__file__).with_name("ran").touch()


@gin.configurable
def SentBlock(d_model):
    return tl.Residual(tl.Dense(d_model))
"""


def settings(folder="run"):
    return RunFolder(folder).read_spec().settings.by_key()


def would_be(*arguments, folder="run", **flags):
    return resolve(load_config(*arguments, **flags), RunFolder(folder)).spec


def test_the_folder_alone_resumes_a_run_from_anywhere(home, tmp_path, monkeypatch, capsys):
    whole, before = observing.losses("run"), settings()
    shutil.rmtree("run/checkpoints/4")
    Path("tiny.gin").unlink()
    monkeypatch.chdir(tmp_path)
    Path("config.gin").write_text("run.model = @ReLM")
    assert reloom("train", "-dir", home / "run") == 0
    assert "from step 2" in capsys.readouterr().err
    assert (observing.losses(home / "run"), settings(home / "run")) == (whole, before)


def test_a_run_that_never_saved_starts_again_as_it_was_unless_told_otherwise(home, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr("reloom.training.loop.Loop.train", lambda _: (_ for _ in ()).throw(SystemError))
        train(folder="killed")
    assert would_be(None, folder="killed").settings.by_key() == settings()
    assert would_be("relm", folder="killed").model.name == "ReLM"


def test_evaluate_finds_relative_paths_from_another_directory_and_after_a_move(home, tmp_path, monkeypatch, capsys):
    loss = pytest.approx(read_metrics("run")[-1]["val_loss"])
    monkeypatch.chdir(tmp_path)
    assert observing.scores(["-dir", home / "run"])["loss"] == loss
    Path("deep").mkdir()
    assert observing.scores(["-dir", shutil.move(home / "run", "deep/alone")])["loss"] == loss
    assert "Warning" not in capsys.readouterr().err


def test_data_named_from_another_directory_leaves_the_other_paths_right(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert reloom("train", "-dir", "home/run", "-train", "home/pairs.tsv", "-steps", 5) == 0
    assert (settings("home/run")["data.train"], settings("home/run")["data.val"]) == (
        ["home/pairs.tsv"],
        [f"{home}/val.tsv"],
    )


def test_a_preset_may_change_under_a_run_but_not_be_swapped(home, monkeypatch, capsys):
    monkeypatch.setattr(resources, "PRESETS", home / "presets")
    Path("presets").mkdir()
    Path("presets/small.gin").write_text(CONFIG)
    assert reloom("train", "-dir", "preset", "-config", "small", *DATA, "-steps", 1) == 0
    before = settings("preset")
    for name in ("small", "large"):
        Path(f"presets/{name}.gin").write_text(f"{CONFIG}sizes.d_model = 32\nblock.rotary = True\nrun.seed = 5")
    assert would_be("small", folder="preset").settings.by_key() == before
    assert reloom("train", "-dir", "preset", "-config", "large", *DATA) == 2
    assert "sizes.d_model: was 16, is now 32" in capsys.readouterr().err


def test_edits_to_the_default_config_are_neither_applied_nor_passed_over_in_silence(home, capsys):
    Path("config.gin").write_text(CONFIG)
    assert reloom("train", "-dir", "local", *DATA, "-steps", 1) == 0
    edit("config.gin", "sizes.dropout = 0.1", "sizes.dropout = 0.2")
    assert reloom("train", "-dir", "local") == 2
    assert "sizes.dropout in config.gin: was 0.1, is now 0.2" in capsys.readouterr().err
    assert reloom("train", "-dir", "local", "-steps", 2) == 0
    assert "add -config config.gin" in capsys.readouterr().err and settings("local")["sizes.dropout"] == 0.1
    assert would_be("config.gin", folder="local").model.dropout == 0.2


def test_a_macro_on_a_resume_sets_what_uses_it(home):
    Path("config.gin").write_text(f"{CONFIG}decay = 0.5\nAdamW.weight_decay = %decay")
    assert reloom("train", "-dir", "local", *DATA, "-steps", 1) == 0
    assert would_be(None, ["decay = 0.25"], folder="local").settings.by_key()["AdamW.weight_decay"] == 0.25


def test_another_source_is_refused_and_the_same_one_is_known_by_any_name(home, capsys):
    shutil.copytree("run", "other")
    assert train("-init_from", "run", "-steps", 1, folder="tuned") == 0
    before = contents("tuned")
    assert train("-init_from", "other", "-steps", 2, folder="tuned") == 2
    assert f"run.init_from: was '{home}/run', is now '{home}/other'" in capsys.readouterr().err
    assert contents("tuned") == before
    assert would_be(None, flags={"run.init_from": f"{home}/run/"}, folder="tuned").source == f"{home}/run"


def test_a_finished_run_refuses_other_settings_unless_it_has_steps_left_for_them(home, capsys):
    rate, before = ("-gin", "lr_schedules.constant.value = 0.5"), contents("run")
    assert train(*rate) == 2
    assert "constant.value: was 0.01, is now 0.5" in capsys.readouterr().err and contents("run") == before
    assert train("-steps", 2) == 2
    assert "was run.steps = 4, is now run.steps = 2" in capsys.readouterr().err
    assert train(*rate, "-steps", 5) == 0
    assert read_metrics("run")[-1]["learning_rate"] == 0.5


def test_a_finished_sweep_refuses_another_rate(home, capsys):
    shutil.copytree("run", "sweep/seed=0")
    flags = "-dir", "sweep", "-seeds", 1, "-config", "tiny.gin", *DATA
    assert reloom("sweep", *flags, "-gin", "lr_schedules.constant.value = 0.5") != 0
    assert "was 0.01, is now 0.5" in capsys.readouterr().err and not Path("sweep/report.html").exists()


def test_a_new_length_is_compared_with_the_one_that_was_in_force(home, capsys):
    edit("tiny.gin", "run.steps = 4", "run.epochs = 0.1")
    assert train(folder="epochs") == 0
    assert reloom("train", "-dir", "epochs", "-gin", "run.steps = 2") == 0
    said = capsys.readouterr().err
    assert "changes the length from run.epochs = 0.1 to run.steps = 2." in said and "1000" not in said
    assert read_metrics("epochs")[-1]["step"] == 2


def test_a_dry_run_describes_what_the_command_would_do(home):
    assert "sizes.d_model = 16\n" in observing.command("train", "-dir", "run", "-dry_run")["config"]
    other = observing.command("train", "-dir", "run", "-dry_run", "-config", "tiny.gin", "-seed", 1)
    assert "run.seed = 1\n" in other["config"]


@pytest.fixture
def site(home):
    """Serves the working folder to whoever has the password and the token."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            is_let_in = self.headers["Authorization"] == "Basic YW5uOmh1bnRlcjI=" and "opensesame" in self.path
            super().do_GET() if is_let_in else self.send_error(401)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=home)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://ann:hunter2@127.0.0.1:{server.server_port}/{{}}?token=opensesame"
        server.shutdown()


def test_a_urls_secret_is_used_but_never_stored_or_shown_and_a_resume_keeps_its_copy(site, capsys):
    url = site.format("pairs.tsv")
    flags = "-config", "tiny.gin", "-train", url, "-val", "val.tsv", "-steps", 1
    assert reloom("train", "-dir", "out/run", *flags) == 0
    write_pairs("pairs.tsv", PAIRS[:30])
    assert reloom("train", "-dir", "out/run", "-steps", 2) == 0
    assert reloom("train", "-dir", "out/new", *flags) == 0
    kept, new = (RunFolder(f"out/{name}").read_record().data["training data"] for name in ("run", "new"))
    assert kept.startswith("40 examples") and new.startswith("30 examples")
    assert reloom("export", "-dir", "out/run", "-out", "out/bundle") == 0
    assert reloom("report", "-dir", "out/run", "run", "-out", "out/report.html") == 0
    for mistake in (["-train", site.format("absent.tsv")], ["-gin", f"data.trian = {url!r}"], ["-gin", f"x.y = {url}"]):
        assert train(*mistake, folder="out/failed") == 2
    everything = b"".join([*contents("out").values(), "".join(capsys.readouterr()).encode()])
    assert b"/pairs.tsv" in everything and b"hunter2" not in everything and b"opensesame" not in everything
    assert b"pairs.tsv" not in b"".join(contents("out/bundle").values())


@pytest.mark.parametrize("text", ["data.train = {!r}", "DATA = [{!r}]\ndata.train = %DATA"])
def test_a_secret_in_the_default_config_is_not_stored(text, home):
    Path("config.gin").write_text(text.format("http://ann:hunter2@127.0.0.1:9/a.tsv?token=opensesame"))
    stored = str(draft(load_config(None)).spec.to_json())
    assert "127.0.0.1:9/a.tsv" in stored and "hunter2" not in stored and "opensesame" not in stored


@pytest.mark.parametrize("password", ["hunter2", "hun/ter2", "hun@ter2"])
@pytest.mark.parametrize(
    "command",
    [
        "{}",
        "train {}",
        "train -trian={}",
        "train -steps {}",
        "train -format {}",
        "train -config {}",
        "generate -dir {}",
    ],
)
def test_a_url_in_the_wrong_place_is_refused_without_its_secret(command, password, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(reloom(*command.format(f"http://ann:{password}@127.0.0.1:9/a.tsv?opensesame").split()))
    said = capsys.readouterr().err
    assert "Error" in said or "error" in said
    assert "ter2" not in said and "opensesame" not in said


@pytest.mark.parametrize("text", ["See http://host:80/a@b.tsv.", "Is it http://host/a?", "gs://b/a?b", "http://h/a#2"])
def test_a_message_keeps_a_url_that_has_no_secret(text):
    assert str(UserError(text)) == text


def test_a_runs_own_code_runs_only_for_who_trained_it_names_its_config_or_trusts_it(home, monkeypatch, capsys):
    def runs_code(*arguments):
        sys.modules.pop("sent_block", None)
        Path("ran").unlink(missing_ok=True)
        status = reloom(*arguments)
        assert status == 0 or "-trust_code" in capsys.readouterr().err
        assert Path("ran").exists() == (status == 0)
        return status == 0

    def as_stranger(name):
        monkeypatch.setenv("RELOOM_CACHE", str(home / name))

    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("gin.config._INTERACTIVE_MODE", True)  # So that the module may register its block again.
    Path("sent_block.py").write_text(BLOCK)
    Path("sent.gin").write_text(f"import sent_block\n{CONFIG}run.model = @Decoder\nDecoder.blocks = [@SentBlock]")
    generate = "generate", "-dir", "sent", "-prompt", "Hello", "-max_tokens", 1
    assert runs_code("train", "-dir", "sent", "-config", "sent.gin", *DATA, "-steps", 1)
    assert runs_code(*generate) and runs_code("train", "-dir", "sent")

    Path("sent_block.py").write_text(f"{BLOCK}# No longer the code that trained.")
    assert not runs_code(*generate)
    Path("sent_block.py").write_text(BLOCK)
    as_stranger("stranger")
    for command in ("train", "evaluate", "export -out bundle", "train -dry_run", "serve -port 0"):
        assert not runs_code(*command.split(), "-dir", "sent")
    assert not runs_code(*generate) and not runs_code("train", "-init_from", "sent", "-dir", "tuned", *DATA)
    assert runs_code(*generate, "-trust_code") and not runs_code(*generate)
    assert runs_code("train", "-dir", "sent", "-config", "sent.gin", "-steps", 1)
