"""`reloom serve`."""

import argparse
import os
import sys

from reloom.cli.flags import (
    add_history_flag,
    add_json_flag,
    add_max_length_flag,
    add_model_flags,
    add_number_flags,
    add_system_flag,
    flag,
    load_flagged_model,
    print_json,
)
from reloom.cli.terminal import say
from reloom.environment import return_large_blocks
from reloom.errors import UserError
from reloom.serving.limits import Limits

KEY_VARIABLE = "RELOOM_API_KEY"
_BYTES_PER_TOKEN = 16  # Of JSON, which may spell a character in six.
_LIMITS = {
    "slots": "completions decoded together",
    "max_queue": "requests that may wait beyond those",
    "max_tokens": "the most new tokens that a request gets",
    "max_body_bytes": f"the largest request; left out, it is at least {_BYTES_PER_TOKEN} times -max_length",
    "prefix_cache_mb": "megabytes of recent conversations to keep, so that their next turns start sooner",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    flag(parser, "host", "the address to listen on (default: 127.0.0.1)", default="127.0.0.1")
    flag(parser, "port", "the port; 0 takes any free one (default: 8000)", type=int, default=8000)
    flag(parser, "api_key", f"the key that requests must carry (default: ${KEY_VARIABLE}, else none)", metavar="KEY")
    flag(parser, "allow_anyone", "serve beyond this machine with no key", action="store_true")
    allowed = "on loopback, also answer requests whose Host or Origin has this name, as a proxy's do; '*' is any"
    flag(parser, "allow_host", allowed, action="extend", nargs="+", default=[], metavar="NAME")
    flag(parser, "devices", "split the model over this many devices (default: 1)", type=int, default=1, metavar="N")
    for name, description in _LIMITS.items():
        flag(parser, name, f"{description} (default: {getattr(Limits, name)})", type=int, metavar="N")
    add_number_flags(parser)
    add_max_length_flag(parser)
    add_system_flag(parser)
    add_history_flag(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    given = {name: value for name in _LIMITS if (value := getattr(args, name)) is not None}
    room = max(Limits.max_body_bytes, _BYTES_PER_TOKEN * (args.max_length or 0))
    limits = Limits(**{"max_body_bytes": room} | given)
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise UserError(f"the API key (-api_key or ${KEY_VARIABLE}) is unusable. Give it ASCII characters, no spaces.")

    from reloom.serving.guard import LoopbackGuard, host_name
    from reloom.serving.server import Server, is_loopback, listen, url_of

    allowed_hosts = [host_name(given) for given in args.allow_host]
    with listen(args.host, args.port, may_be_public=key is not None or args.allow_anyone) as listener:
        host, port = listener.getsockname()[:2]
        url = url_of(host, port)

        return_large_blocks()
        from reloom.generation.engine import Engine
        from reloom.generation.prefixes import PrefixCache
        from reloom.serving.app import make_app
        from reloom.serving.limits import Served
        from reloom.serving.worker import Worker

        loaded = load_flagged_model(args, args.history).loaded
        name = loaded.name.encode(errors="replace").decode()  # A folder's name need not be UTF-8, and JSON must.
        worker = Worker(Engine(loaded, limits.slots, PrefixCache(limits.prefix_cache_mb)), limits)
        say(f"Warming up {name} ({loaded.model.name}, step {loaded.step}) on {url}")

        def announce() -> None:
            say(f"Ready. Try it at {url}, or give an OpenAI client the base URL {url}/v1")
            if args.json:
                print_json({"url": url, "model": name, "step": loaded.step})
                sys.stdout.flush()

        app = make_app(worker, Served(name, loaded.template, loaded.model.max_len), limits, key)
        guarded = LoopbackGuard(app, allowed_hosts, args.host) if is_loopback(host) else app
        return Server(guarded, worker, announce).serve_until_stopped(listener)
