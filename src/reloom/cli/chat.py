"""`reloom chat`."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator

from reloom.checks import require_whole
from reloom.cli import sampling_flags as shared
from reloom.cli.flags import flag
from reloom.console import say

_RESET, _QUIT = "/reset", "/quit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_generation_flags(parser, "message to send instead of reading standard input")
    flag(parser, "history", "the most earlier turns to carry as context (default: all that fit)", type=int, metavar="N")


def run(args: argparse.Namespace) -> None:
    sampling, script = shared.read_sampling(args), shared.read_prompts(args)
    require_whole("-history", args.history or 0)
    model = shared.load_flagged_model(args)

    from reloom.generation.conversation import Conversation

    is_live = not script and sys.stdin.isatty()
    if is_live:
        say(f"Talking to {model.loaded.name}, step {model.loaded.step}. {_RESET} forgets; {_QUIT} or Ctrl-D leaves.")
    messages = itertools.takewhile(lambda message: message.strip() != _QUIT, script or _typed_lines(is_live))
    conversation, completions = Conversation(model.loaded, args.history), []
    for message in filter(str.strip, messages):
        if message.strip() == _RESET:
            conversation = Conversation(model.loaded, args.history)
            continue
        conversation.add(message)
        try:
            if args.json:
                completions.append(model.generate(conversation.context(), **sampling))
                conversation.add(completions[-1].text)
            else:
                conversation.add(shared.print_stream(model, conversation.context(), sampling))
        except KeyboardInterrupt:  # At a terminal it ends the reply alone.
            if not is_live:
                raise
    if args.json:
        shared.print_completions(completions)


def _typed_lines(is_live: bool) -> Iterator[str]:
    edits_lines = is_live and sys.stdout.isatty()
    if edits_lines:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` a history and arrow keys.
    while True:
        if is_live and not edits_lines:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            yield input("> " if edits_lines else "").removesuffix("\r")
        except EOFError:
            if is_live:
                say("")
            return
