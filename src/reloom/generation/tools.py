"""Which of a request's tools a model is shown, and which it may or must call."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from reloom.errors import UserError
from reloom.generation.settings import Sampling

if TYPE_CHECKING:  # `reloom --help` imports this module.
    from reloom.data.templates import Template
    from reloom.data.templates.forms import CallForm

MOST_TOOLS = 128


class Calling(NamedTuple):
    form: "CallForm"
    functions: list[Mapping[str, Any]]  # Each has a name.
    is_required: bool
    is_parallel: bool


def shown_tools(template: "Template", sampling: Sampling) -> list[Any]:
    """Front ends send tools with every chat, so a model that never learnt any sees them only if it must call one."""
    mode, _ = _choice(sampling.tool_choice)
    return list(sampling.tools or ()) if mode == "required" or (mode == "auto" and template.takes_tools) else []


def calling(template: "Template", sampling: Sampling) -> Calling | None:
    """None if the answer can hold no call."""
    mode, names = _choice(sampling.tool_choice)
    functions = {name: _function(tool) for tool in shown_tools(template, sampling) if (name := tool_name(tool))}
    if mode == "required" and not functions:
        raise UserError("tool_choice demands a call, but tools has no function with a name. Give one.")
    if len(functions) > MOST_TOOLS:
        raise UserError(f"there are {len(functions):,} tools, and the limit is {MOST_TOOLS}. Give fewer.")
    if not functions:
        return None
    if unknown := [name for name in names if name not in functions]:
        raise UserError(f"tool_choice names {reprlib.repr(unknown[0])}, which is not in tools. Name one that is.")
    if (form := template.call_form) is None:
        if mode == "required":
            raise UserError('this model writes calls in a form that Reloom cannot enforce. Use tool_choice "auto".')
        return None
    is_named = isinstance(sampling.tool_choice, Mapping) and "allowed_tools" not in sampling.tool_choice
    is_parallel = sampling.parallel_tool_calls and form.is_tagged and not is_named
    allowed = [function for name, function in functions.items() if name in names or not names]
    return Calling(form, allowed, mode == "required", is_parallel)


def _choice(choice: Any) -> tuple[str, Sequence[str | None]]:
    """The mode, and the names that it is limited to, if any."""
    if choice in ("none", "auto", "required"):
        return choice, ()
    if name := tool_name(choice):
        return "required", [name]
    allowed = choice.get("allowed_tools") if isinstance(choice, Mapping) else None
    if isinstance(allowed, Mapping) and allowed.get("mode") in ("auto", "required"):
        return allowed["mode"], list(map(tool_name, tools)) if isinstance(tools := allowed.get("tools"), list) else ()
    raise UserError(
        f'tool_choice = {reprlib.repr(choice)} is unknown. Use "none", "auto", "required" or '
        '{"type": "function", "function": {"name": ...}}.'
    )


def _function(tool: Any) -> Mapping[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def tool_name(tool: Any) -> str | None:
    return name if isinstance(name := _function(tool).get("name"), str) else None
