"""The command as a process: its streams, its signals and its restart."""

import importlib
import io
import json
import os
import runpy
import signal
import subprocess
import sys
import time

import pytest

from reloom import resources
from reloom.cli import signals, terminal
from reloom.cli.main import main
from reloom.formats import folder as export_folder
from tests.formats.samples import tiny_bundle

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\x08\x7f"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def command(monkeypatch):
    """Runs a function in place of a command's own."""

    def run(name, action, **options):
        monkeypatch.setattr(f"reloom.cli.{name}.run", lambda _: action())
        return main([name], **options)

    return run


def wait_for_the_signal():
    for _ in range(6000):
        time.sleep(0.01)


def imported_by(script):
    """The top-level packages, outside the standard library, that a fresh process loads for `script`."""
    program = f"import sys\nbefore = set(sys.modules)\n{script}\nprint(*set(sys.modules) - before)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {name.partition(".")[0] for name in done.stdout.splitlines()[-1].split()} - sys.stdlib_module_names


def test_help_imports_only_the_standard_library():
    script = """
import contextlib
from reloom.cli.main import COMMANDS, main
for arguments in ([], *([name] for name in COMMANDS)):
    with contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
"""
    assert imported_by(script) == {"reloom"}


def test_only_control_characters_are_spelt_out():
    assert terminal.printable("a\tb\r\n한 🙂\\\rc\x1b\x9b") == "a\tb\r\n한 🙂\\\\u000dc\\u001b\\u009b"


def test_data_names_and_errors_cannot_drive_a_terminal(tmp_path, monkeypatch):
    (data := tmp_path / f"{HOSTILE}.tsv").write_text(f"a{HOSTILE}\tb\n" * 3, encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", out := Terminal())
    monkeypatch.setattr(sys, "stderr", err := io.StringIO())
    assert main(["inspect", str(data), "-limit", "1"]) == 0
    assert json.loads(out.getvalue())["context"] == f"a{HOSTILE}"
    assert main(["inspect", str(data), "-columns", f"{HOSTILE},b"]) == 2
    with pytest.raises(SystemExit):
        main(["train", HOSTILE])
    assert err.getvalue().count("title") >= 3
    assert (out.getvalue() + err.getvalue()).replace("\n", "").isprintable()


@pytest.mark.parametrize(("kind", "expected"), [(Terminal, terminal.printable(HOSTILE)), (io.StringIO, HOSTILE)])
def test_a_models_text_is_escaped_on_a_terminal_and_exact_in_a_file(command, monkeypatch, kind, expected):
    monkeypatch.setattr(sys, "stdout", out := kind())
    assert command("generate", lambda: print(*HOSTILE, sep="", end="")) == 0
    assert out.getvalue() == expected


def test_samples_are_escaped_on_their_way_to_tee(capsys):
    importlib.import_module("reloom.cli.train")._print_ending({"samples": [{"model": HOSTILE}]})
    assert terminal.printable(HOSTILE) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("redirection", "arguments", "status"),
    [("2>&-", "inspect absent", 2), ("2>/dev/full", "inspect absent", 2), ("<&- >&- 2>&-", "inspect data", 0)],
)
def test_a_lost_stream_does_not_change_the_exit_status(redirection, arguments, status):
    script = f'"$0" -m reloom {arguments} {redirection}'
    done = subprocess.run(["sh", "-c", script, sys.executable], cwd=resources.ROOT, capture_output=True)
    assert (done.returncode, done.stdout) == (status, b"")


def test_only_the_loss_of_the_reader_counts_as_success(command, monkeypatch):
    def lose_a_connection():
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        command("generate", lose_a_connection)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe, write_through=True))
        assert command("generate", lambda: print("text")) == 0


@pytest.mark.parametrize("owns_process", [False, True])
def test_ctrl_c_is_not_lost_in_an_import(command, tmp_path, monkeypatch, owns_process):
    module = "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\nexcept BaseException:\n    pass\n"
    (tmp_path / f"swallows_{owns_process}.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "_exit", (exits := []).append)

    def import_and_work():
        importlib.import_module(f"swallows_{owns_process}")
        wait_for_the_signal()

    assert command("generate", import_and_work, owns_process=owns_process) == 130
    assert set(exits) == ({130} if owns_process else set())


def test_ctrl_c_is_not_lost_in_a_finalizer(command):
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    assert command("generate", lambda: (Finalized() and None, wait_for_the_signal())) == 130


def test_nohup_is_obeyed():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    replaced = signals.handle(signals.STOPPING, print)
    signals.restore(replaced | {signal.SIGHUP: earlier})
    assert set(replaced) == {signal.SIGINT, signal.SIGTERM}


def test_sigterm_during_an_export_leaves_no_draft(tmp_path, monkeypatch):
    source = tiny_bundle(tmp_path / "source", extra="sizes.n_layers = 1\n")
    monkeypatch.setattr(export_folder, "write_record", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert main(["export", "-dir", str(source), "-format", "huggingface", "-out", str(tmp_path / "out")]) == 143
    assert list(tmp_path.iterdir()) == [source]


def test_a_script_run_within_another_program_does_not_restart_it(monkeypatch):
    """As `%run train.py` does in a notebook."""
    monkeypatch.setattr("reloom.cli.main.restart_with_huge_pages", lambda: pytest.fail("the kernel was replaced"))
    monkeypatch.setattr(sys, "argv", ["train.py", "-steps", "1"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("reloom.cli.train.run", lambda args: args.steps + 6)
    with pytest.raises(SystemExit, match="7"):
        runpy.run_path(str(resources.ROOT / "train.py"), run_name="__main__")


@pytest.mark.parametrize("start", [["train.py"], ["-m", "reloom"]])
def test_a_process_of_its_own_may_restart(tmp_path, start):
    hook = "import sys, reloom.environment as e\ne.restart_with_huge_pages = lambda: sys.exit(7)\n"
    (tmp_path / "sitecustomize.py").write_text(hook)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    assert subprocess.run([sys.executable, *start, "-h"], cwd=resources.ROOT, env=environment).returncode == 7
