"""The program that `sandbox.py` starts. It answers each line of JSON with another, until its input ends."""

import contextlib
import datetime
import functools
import json
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

_TODAY = datetime.datetime(2024, 7, 26)  # Fixed, so that runs repeat. It is also what Llama 3's templates default to.


class _Refusal(Exception):
    pass


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark their answers with it. Reloom finds answers itself, so the tag only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    del environment.filters["random"], environment.globals["lipsum"]
    return environment.from_string(source)


def _answer(source: str, variables: dict[str, Any], seconds: float, characters: int) -> dict[str, str]:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process, even in the middle of one operation.
    try:
        text = _compiled(source).render(variables)
    except _Refusal as refusal:
        return {"error": str(refusal)[:500]}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:500]}
    return {"text": text} if len(text) <= characters else {"error": f"it writes over {characters:,} characters"}


if __name__ == "__main__":
    with contextlib.suppress(ValueError):  # macOS refuses the limit, as does a lower one that is already in force.
        resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]),) * 2)
    for request in map(json.loads, sys.stdin):
        print(json.dumps([_answer(request["source"], **case) for case in request["cases"]]), flush=True)
