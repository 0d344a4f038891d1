"""SmolLM2-135M-Instruct, untuned, turns model-written requests for a table into JSON, with a schema and without.

Both sides decode greedily after the same prompt, which shows the wanted keys. Without the schema, the first `{...}` of
an answer counts. Speed is the process's CPU time for one prompt, inside a JSON string, where most tokens are allowed.
"""

import json
import re
import tempfile
import time

import pydantic

import reloom
from benchmarks import runs
from benchmarks.harness import Result, alternate, main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("Ann", "Omar", "Mei", "Jonas")
REQUESTS = ("I am {}, and I need a table for {}.", "{} called to book for {} people.", "This is {}. We will be {}.")
PROMPT = 'Give the "name" and the number of "guests" as JSON: {}'
NEW_TOKENS = 48


class Booking(pydantic.BaseModel, strict=True):
    name: str = pydantic.Field(max_length=30)
    guests: int = pydantic.Field(ge=1, le=20)


def booking_in(text: str) -> Booking | None:
    try:
        return Booking.model_validate_json("".join(re.findall(r"\{.*?\}", text, re.DOTALL)[:1]))
    except pydantic.ValidationError:
        return None


def score(model: reloom.Model, quick: bool) -> list[Result]:
    cases = [(name, 2 + (3 * i + j) % 11, text) for i, name in enumerate(NAMES) for j, text in enumerate(REQUESTS)]
    cases, results = cases[: 2 if quick else None], []
    prompts = [PROMPT.format(text.format(name, guests)) for name, guests, text in cases]
    for side, settings in (("without", {}), ("with", {"json_schema": Booking.model_json_schema()})):
        texts = [model.generate(x, temperature=0, max_tokens=NEW_TOKENS, **settings).text for x in prompts]
        print(*map(json.dumps, texts), sep="\n")
        found = list(map(booking_in, texts))
        right = [Booking(name=name, guests=guests) == x for (name, guests, _), x in zip(cases, found, strict=True)]
        results.append(Result(f"valid {side} the schema", sum(map(bool, found)), f"of {len(cases)}"))
        results.append(Result(f"right {side} the schema", sum(right), f"of {len(cases)}"))

    def pace(**settings: object) -> dict[str, float]:
        began, pieces = None, model.stream("Tell a story.", temperature=0, max_tokens=NEW_TOKENS, **settings)
        for _ in pieces:
            began = began or time.process_time()
        return {"ms": 1000 * (time.process_time() - began) / (NEW_TOKENS - 1)}

    sides = {
        "without": lambda: pace(ignore_eos=True),
        "with": lambda: pace(json_schema={"type": "string", "minLength": 5000}, ignore_eos=True),
    }
    paces = alternate(sides, 1 if quick else 3)
    return results + [Result(f"CPU time per token, {side} a schema", paces[side]["ms"], "ms") for side in sides]


def measure(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        return score(reloom.load(runs.reloom("import", "-from", MODEL, "-dir", f"{folder}/base")["dir"]), quick)


if __name__ == "__main__":
    main("structured", measure)
