"""The `reloom` command. A command's module loads its heavy imports in `run`, so `--help` is instant."""

import argparse
import contextlib
import difflib
import importlib
import inspect
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from reloom import __version__
from reloom.cli import terminal
from reloom.cli.progress import show_progress
from reloom.cli.signals import STOPPING, Interrupts
from reloom.environment import prepare_process, restart_with_huge_pages
from reloom.errors import ReloomError, from_os_error, without_secrets

COMMANDS = {
    "train": "Train a model, or resume its run.",
    "inspect": "Print the examples that files will give.",
    "prepare": "Build the tokenizer and the token cache only.",
    "scatter": "Scatter short examples through a long text, to teach recall.",
    "evaluate": "Score a model on a file.",
    "generate": "Continue or answer prompts.",
    "predict": "Give a file back with an answer and a confidence for each record.",
    "chat": "Talk to a model.",
    "export": "Write a model out for other tools.",
    "import": "Make a bundle from a Hugging Face model, a PEFT adapter or a Trax checkpoint.",
    "serve": "Serve a model over the OpenAI protocol.",
    "sweep": "Train a grid of settings and seeds, and report on it.",
    "report": "Draw and compare the curves of runs.",
}
# These leave drafts unless they unwind. Others keep SIGTERM's default, which need not wait for a call into XLA.
_WRITE_FOLDERS = ("export", "import")
_WRITE_FILES = (
    *_WRITE_FOLDERS,
    "prepare",
    "scatter",
    "predict",
    "report",
)  # What these print is not their result, and may be lost.


def launch(*command: str) -> int:
    """`main` for a script. Only a process that runs nothing else may be restarted: a notebook's kernel may not."""
    callers = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if [name for name in callers if name != "runpy"] != [__name__, "__main__"]:
        return main([*command, *sys.argv[1:]])
    terminal.open_closed_streams()
    restart_with_huge_pages()
    try:
        return main([*command, *sys.argv[1:]], owns_process=True)
    except Exception:
        sys.stderr.write(terminal.printable(without_secrets(traceback.format_exc())))
        return 1
    finally:
        terminal.drop_unwritten()


def main(argv: Sequence[str] | None = None, owns_process: bool = False) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    with terminal.guarded():
        name = _top_parser().parse_args(arguments[:1] or ["--help"]).command
        unwinds = name in _WRITE_FOLDERS
        interrupts = Interrupts(STOPPING if unwinds else [signal.SIGINT], may_exit=owns_process and not unwinds)
        try:
            with interrupts:
                return _run(name, arguments[1:])
        except ReloomError as error:
            terminal.say(f"Error: {error}")
            return error.exit_status
        except KeyboardInterrupt:
            return interrupts.exit_status
        except OSError as error:
            if isinstance(error, BrokenPipeError) and terminal.has_lost_its_reader():  # `head` has what it wants.
                return 0
            if explained := from_os_error(error):
                terminal.say(f"Error: {explained}")
                return explained.exit_status
            raise


def _run(name: str, arguments: list[str]) -> int:
    command = importlib.import_module(f"reloom.cli.{'import_' if name == 'import' else name}")
    parser = _Parser(prog=f"reloom {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    args = _parse(parser, arguments)
    prepare_process()
    terminal.show_log()
    show_progress()
    if name in ("train", "sweep"):  # They guard their own output, since a cluster gives them a new standard output.
        return command.run(args)
    with contextlib.redirect_stdout(terminal.forgiving(sys.stdout) if name in _WRITE_FILES else sys.stdout):
        status = command.run(args) or 0
        sys.stdout.flush()
    return status


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, **options: Any) -> None:
        super().__init__(prog, description=description, add_help=False, **options)
        self.add_argument("-h", "-help", "--help", action="help", help="show this help")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        # It quotes the arguments, which a shell's glob may have made, and which may hold a password.
        super().exit(status, message and terminal.printable(without_secrets(message)))


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        close = difflib.get_close_matches(unknown[0].lstrip("-").partition("=")[0], vars(args), n=1)
        is_misspelt = close and unknown[0].startswith("-") and f"-{close[0]}" in parser.format_usage()
        remedy = f"Did you mean -{close[0]}?" if is_misspelt else f"See {parser.prog} --help."
        parser.exit(2, f"Error: {parser.prog} does not take {' '.join(unknown)}. {remedy}\n")
    return args


def _top_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    parser = _Parser(
        prog="reloom",
        description=f"Train a language model on your own text.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `reloom COMMAND --help`")
    parser.add_argument("-version", "--version", action="version", version=__version__)
    return parser
