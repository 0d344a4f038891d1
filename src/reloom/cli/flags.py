"""Flags that several commands share."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

from reloom.api.flags import READING, TRUST, Flag


def flag(parser: argparse.ArgumentParser, name: str, description: str, **options: Any) -> None:
    """Adds a flag that takes one dash or two."""
    parser.add_argument(f"-{name}", f"--{name}", help=description, **options)


def add_flags(parser: argparse.ArgumentParser, table: Iterable[Flag]) -> None:
    """A flag that is not given has the value None."""
    for entry in table:
        if entry.kind is bool:
            options: dict[str, Any] = {"action": "store_true", "default": None}
        elif entry.name in ("gin", "vary"):
            options = {"action": "append", "metavar": entry.metavar}
        elif entry.kind is list:
            options = {"action": "extend", "nargs": "+", "metavar": entry.metavar}
        elif entry.kind is tuple:
            options = {"action": "extend", "nargs": "+", "type": float, "metavar": entry.metavar}
        else:
            options = {"type": entry.kind, "choices": entry.choices, "metavar": entry.metavar}
        flag(parser, entry.name, entry.help, **options)


def add_dir_flag(parser: argparse.ArgumentParser, description: str = "the run folder") -> None:
    flag(parser, "dir", f"{description} (default: train)", default="train")


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    flag(parser, "json", "print the result as one JSON object", action="store_true")


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    flag(parser, TRUST.name, TRUST.help, action="store_true")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_dir_flag(parser, "a run folder or a bundle")
    flag(parser, "checkpoint", "which checkpoint to read (default: best)", default="best", metavar="latest|best|STEP")
    add_trust_flag(parser)


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, READING)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, ensure_ascii=False))
