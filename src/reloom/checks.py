"""Checks of settings, with the same message wherever the setting lives."""

from collections.abc import Collection

from reloom.errors import UserError

OBJECTIVES = ("sft", "dpo", "kto", "grpo", "distill")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
QUANTIZED_TYPES = ("int8", "int4")


def require_choice(setting: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise UserError(f"{setting} = {value!r} is not known. Choose one of {', '.join(map(repr, choices))}.")


def require_positive(owner: str, **sizes: object) -> None:
    """None passes: it means that the size is chosen elsewhere."""
    for name, size in sizes.items():
        if size is not None:
            require_whole(f"{owner}.{name}", size, least=1)


def require_whole(setting: str, value: object, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise UserError(f"{setting} = {value!r} is impossible. Set it to a whole number from {least} to {2**31 - 1}.")


def require_above_zero(setting: str, value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise UserError(f"{setting} = {value!r} is impossible. Set it to a number above 0.")


def require_at_most(setting: str, value: float | None, most: int) -> None:
    if value is not None and value > most:
        raise UserError(f"{setting} = {value!r} is over the limit. Set it to {most} or less.")


def require_share(setting: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise UserError(f"{setting} = {value!r} is impossible. Set it to a number from 0 up to, but not including, 1.")


def require_patterns(setting: str, value: object, example: str) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UserError(f"{setting} = {value!r} is not a list of patterns, such as [{example!r}].")
    return tuple(patterns)
