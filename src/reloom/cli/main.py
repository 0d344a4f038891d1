"""The `reloom` command. A command's module loads its heavy imports in `run`, so `--help` is instant."""

import argparse
import difflib
import importlib
import io
import os
import sys
from collections.abc import Sequence

from reloom import __version__
from reloom.cli.console import say, show_log
from reloom.cli.progress_bar import show_progress
from reloom.environment import prepare_process, restart_with_huge_pages
from reloom.errors import ReloomError, from_os_error

COMMANDS = {
    "train": "Train a model, or resume its run.",
    "inspect": "Print the examples that files will give.",
    "prepare": "Build the tokenizer and the token cache only.",
    "evaluate": "Score a model on a file.",
    "generate": "Continue or answer prompts.",
    "chat": "Talk to a model.",
    "export": "Write a model out for serving.",
    "import": "Make a bundle from a Hugging Face GPT-2 or a Trax checkpoint.",
    "serve": "Serve a model over the OpenAI protocol.",
    "report": "Draw and compare the curves of runs.",
}


def launch(*command: str) -> int:
    """`main` for a process that does nothing else, and so may be restarted."""
    restart_with_huge_pages()
    return main([*command, *sys.argv[1:]])


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # The locale must not decide what text can be printed.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    name = _top_parser().parse_args(arguments[:1] or ["--help"]).command
    command = importlib.import_module(f"reloom.cli.{'import_' if name == 'import' else name}")
    parser = argparse.ArgumentParser(prog=f"reloom {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    args = _parse(parser, arguments[1:])
    prepare_process()
    show_log()
    show_progress()
    try:
        return command.run(args) or 0
    except ReloomError as error:
        say(f"Error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has what it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if explained := from_os_error(error):
            say(f"Error: {explained}")
            return explained.exit_status
        raise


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
    parser = argparse.ArgumentParser(
        prog="reloom",
        description=f"Train a language model on your own text.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `reloom COMMAND --help`")
    parser.add_argument("-version", "--version", action="version", version=__version__)
    return parser
