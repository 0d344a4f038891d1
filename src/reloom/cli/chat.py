"""`reloom chat`."""

import argparse
import contextlib
import io
import itertools
import sys
from collections.abc import Iterator

from reloom.cli import flags
from reloom.cli.flags import read_prompts
from reloom.cli.terminal import say, warn
from reloom.errors import UserError

_RESET, _QUIT = "/reset", "/quit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_generation_flags(parser, "message to send instead of reading standard input")
    flags.add_history_flag(parser)


def run(args: argparse.Namespace) -> None:
    sampling, script = flags.read_sampling(args), read_prompts(args)
    model = flags.load_flagged_model(args, args.history)
    script += flags.table_prompts(args, model)

    from reloom.generation.generator import Generator
    from reloom.generation.prefixes import PrefixCache
    from reloom.generation.prompts import History

    if model.loaded.template.history != 0:
        model = Generator(model.loaded, PrefixCache())
    is_live = not script and sys.stdin.isatty()
    if is_live:
        say(f"Talking to {model.loaded.name}, step {model.loaded.step}. {_RESET} forgets; {_QUIT} or Ctrl-D leaves.")
    messages = itertools.takewhile(lambda message: message.strip() != _QUIT, script or _typed_lines(is_live))
    history, completions = History(model.loaded), []
    for message in filter(str.strip, messages):
        if message.strip() == _RESET:
            history = History(model.loaded)
            continue
        if len(history.awaited) > 1:
            history.add_unanswered(message)
            continue
        answer, calls = "", None
        try:
            if args.json or args.tools:
                completions.append(last := model.chat(history.prompt(message), **sampling))
                answer, calls = last.text, last.tool_calls if last.finish_reason == "tool_calls" else None
                if not args.json:
                    flags.print_answer(last)
            else:
                answer = flags.print_stream(model, history.prompt(message), sampling)
        except KeyboardInterrupt:  # At a terminal it ends the reply alone.
            if not is_live:
                raise
        history.add(message, answer, calls or ())
        if is_live and calls:
            say("Type the result of each call, one a line.")
    if args.json:
        flags.print_completions(completions)


def _typed_lines(is_live: bool) -> Iterator[str]:
    edits_lines = is_live and sys.stdout.isatty()
    if edits_lines:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` a history and arrow keys.
    if isinstance(sys.stdin, io.TextIOWrapper):  # The locale must not decide what can be typed.
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    for number in itertools.count(1):
        if is_live and not edits_lines:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if edits_lines else "")
        except EOFError:
            if is_live:
                say("")
            return
        if not any("\udc80" <= character <= "\udcff" for character in line):
            yield line.removeprefix("\ufeff").removesuffix("\r")
        elif is_live:  # Some terminals erase only the last byte of a character.
            warn("that line is not UTF-8, so it was not sent. Type it again.")
        else:
            raise UserError(f"standard input, line {number}: this is not UTF-8. Convert it to UTF-8.")
