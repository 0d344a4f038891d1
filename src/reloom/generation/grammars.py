"""What an answer may be, in llguidance's Lark syntax, and the limits within which that compiles quickly and safely."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import llguidance

from reloom.data.templates.forms import END_THINK, THINK
from reloom.errors import UserError
from reloom.generation.settings import Sampling
from reloom.generation.tools import Calling

LIMITS = llguidance.LLParserLimits(verbose_errors=False)
LONGEST_SCHEMA, LONGEST_PATTERN, LONGEST_GRAMMAR = 2**15, 2**12, 2**18  # Characters.
MOST_OBJECTS = 1000  # In a schema. With three times as many, a chain of $refs overflows llguidance's stack.
LONGEST_EXPANSION = 20_000  # Of a pattern's repeats. Text that has no alternative is worked out again for every token.
# With free white space, a small model pads for ever.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANYTHING = "/(?s:.*)/"
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\{(\d{1,18})[,\d]*\}|.", re.DOTALL)


class Opening(NamedTuple):
    """How an answer starts."""

    drops_space: bool  # Whether a first space belongs to the tokenizer, and not to the text.
    is_thinking: bool
    may_think: bool


def lark(sampling: Sampling, calls: Calling | None, opening: Opening) -> str:
    rules, reserved = {}, [f"/\\s*/ {_text(THINK)}"] * opening.may_think
    if sampling.json_schema is not None:
        rules["json"] = _json(sampling.json_schema)
    elif sampling.regex is not None:
        _require_small_pattern(sampling.regex)
        rules["BODY"] = f"/{llguidance.regex_to_lark(sampling.regex, 'd')}/"  # With digits in ASCII alone.
    else:
        rules["BODY"] = " | ".join(map(_text, sampling.choices or ())) or _ANYTHING
    follows_text = follows_free_text(sampling, calls)
    if calls:
        if "json" in rules and not (calls.is_required or calls.form.is_tagged):
            raise UserError(
                "this model's calls are bare JSON, which cannot be told from an answer in JSON. "
                'With a schema, use tool_choice "none" or "required".'
            )
        rules |= _calls(calls)
        reserved += [] if follows_text else ["TRIGGER"]

    def answer(name: str, lead: str, text: str) -> None:
        """`lead` is what may come first and is dropped, and `text` is a body after it."""
        ways = [] if calls and calls.is_required else [f"{lead} json" if "json" in rules else name.upper()]
        if "BODY" in rules:
            rules[name.upper()] = text
        if calls:
            rules[f"{name}_trigger[lazy]"] = f"{name.upper() if follows_text else lead} TRIGGER"
            ways.append(f"{name}_trigger calls")
        rules[name] = " | ".join(ways)

    body, space = _without_start("BODY", *reserved), '" "?' * opening.drops_space
    starts = []
    if not opening.is_thinking:
        answer("direct", space, f'" " {body} | {_without_start(body, _text(" "))}' if space else body)
        starts.append("direct")
    if opening.is_thinking or opening.may_think:
        rules["thought[lazy]"] = f"{space} {_text(THINK)} " * opening.may_think + f"{_ANYTHING} {_text(END_THINK)}"
        lead = "/\\n{0,2}/"
        answer("reasoned", lead, f"{lead} {_without_start(body, _text(chr(10)))}")
        starts.append("thought reasoned")
    grammar = "\n".join(f"{name}: {rule}" for name, rule in ({"start": " | ".join(starts)} | rules).items())
    _require_at_most(len(grammar), LONGEST_GRAMMAR, "characters in all")
    return grammar


def follows_free_text(sampling: Sampling, calls: Calling | None) -> bool:
    """Whether a call may come anywhere, and not only in place of the answer."""
    return calls is not None and calls.form.is_tagged and not (calls.is_required or sampling.is_constrained)


def reason(error: str) -> str:
    """Without llguidance's excerpt of the grammar, which the user never wrote."""
    said = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", re.split(r"\n +\d+ \| |\n<non", error)[0])
    said = said.rpartition("\nerror: ")[2].partition("\n")[0]
    return "no text fits it" if said == "NoExtensionBias" else said[:200]


def _calls(calls: Calling) -> dict[str, str]:
    form, rules = calls.form, {}
    _require_at_most(sum(len(str(_parameters(x))) for x in calls.functions), LONGEST_GRAMMAR, "characters in all")
    for number, function in enumerate(calls.functions):
        head = _text(form.head(function["name"]).removeprefix(form.trigger))
        rules[f"function_{number}"] = f"{head} {_arguments(function)}"
    return rules | {
        "TRIGGER": _text(form.trigger),
        "call": f"({' | '.join(rules)}) {_text(form.tail)}",
        "calls": 'call ("\\n" TRIGGER call)*' if calls.is_parallel else "call",
    }


def _parameters(function: Mapping[str, Any]) -> dict[str, Any]:
    given = function.get("parameters") or function.get("input_schema") or {"properties": {}}
    schema = {**(given if isinstance(given, Mapping) else {}), "type": "object"}
    takes_none = schema.get("properties") == {} and not schema.get("required")
    return {"additionalProperties": False} | schema if takes_none else schema


def _arguments(function: Mapping[str, Any]) -> str:
    """Front ends send schemas of every kind. Unless a tool is `strict`, what cannot be enforced is let go."""
    schema = _parameters(function)
    if function.get("strict"):
        return _json(schema)
    try:
        rule = _json(schema, lenient=True, coerce_one_of=True)
    except UserError:
        return _json({"type": "object"})
    is_error, _ = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=LIMITS)
    return _json({"type": "object"}) if is_error else rule


def _json(schema: Mapping[str, Any], **options: bool) -> str:
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"the schema is not JSON ({error}). Correct it.") from None
    _require_at_most(len(text), LONGEST_SCHEMA, "characters in the schema")
    objects = list(_objects(schema))
    _require_at_most(len(objects), MOST_OBJECTS, "objects in the schema")
    for node in objects:
        keyed = node.get("patternProperties")
        for pattern in (node.get("pattern"), *(keyed if isinstance(keyed, Mapping) else ())):
            if isinstance(pattern, str):
                _require_small_pattern(pattern)
    copy = json.loads(text)
    if not any("allOf" in node or "oneOf" in node for node in objects):  # Closing their parts changes what they mean.
        _close(copy)
    return "%json " + json.dumps(copy | {"x-guidance": _JSON | options})


def _close(schema: dict[str, Any]) -> None:
    """An object that lists its properties gets no others, unless it says so. A small model would invent them."""
    pending = [schema]
    while pending:
        node = pending.pop()
        properties, required = node.get("properties"), node.get("required", [])
        if isinstance(properties, dict) and properties:
            if node.keys() & {"anyOf", "$ref", "patternProperties", "minProperties"}:
                continue
            if isinstance(required, list) and all(isinstance(name, str) and name in properties for name in required):
                node.setdefault("additionalProperties", False)
        named = [node.get(key) for key in ("properties", "$defs", "definitions")]
        listed = [node.get(key) for key in ("anyOf", "prefixItems")]
        parts = [node.get("items"), *(x for group in named if isinstance(group, dict) for x in group.values())]
        parts += [x for group in listed if isinstance(group, list) for x in group]
        pending += [part for part in parts if isinstance(part, dict)]


def _objects(value: Any) -> Iterator[Mapping[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(node := pending.pop(), Mapping):
            yield node
            pending += node.values()
        elif isinstance(node, list | tuple):
            pending += node


def _require_small_pattern(pattern: str) -> None:
    _require_at_most(len(pattern), LONGEST_PATTERN, "characters in the pattern")
    sizes, last = [0], 1  # Of each open group, and of what a count would repeat.
    for part in _PATTERN_PART.finditer(pattern):
        if part[0] == "(":
            sizes.append(0)
        elif part[1]:
            sizes[-1] += last * (int(part[1]) - 1)
            last *= int(part[1])
        else:
            last = sizes.pop() if part[0] == ")" and sizes[1:] else 1
            sizes[-1] += last
        if sizes[-1] > LONGEST_EXPANSION:
            raise UserError(f"the pattern's repeats ask for over {LONGEST_EXPANSION:,} characters. Lower their counts.")


def _require_at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise UserError(f"the constraint has {count:,} {what}, and the limit is {most:,}. Make it smaller.")


def _without_start(terminal: str, *starts: str) -> str:
    return f"({terminal} & ~(({' | '.join(starts)}) {_ANYTHING}))" if starts else terminal


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
