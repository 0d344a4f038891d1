"""Flags that several commands share."""

import argparse
import json
from typing import Any

from reloom.data.options import FORMATS


def flag(parser: argparse.ArgumentParser, name: str, description: str, **options: Any) -> None:
    """Adds a flag that takes one dash or two."""
    parser.add_argument(f"-{name}", f"--{name}", help=description, **options)


def add_dir_flag(parser: argparse.ArgumentParser, description: str = "the run folder") -> None:
    flag(parser, "dir", f"{description} (default: train)", default="train")


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    flag(parser, "json", "print the result as one JSON object", action="store_true")


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    flag(parser, "trust_code", "let a bundle's config import and call your own code", action="store_true")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_dir_flag(parser, "a run folder or a bundle")
    flag(parser, "checkpoint", "which checkpoint to read (default: best)", default="best", metavar="latest|best|STEP")
    add_trust_flag(parser)


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    flag(parser, "format", "how to read the files (default: recognise it)", choices=FORMATS)
    flag(parser, "columns", "the columns or keys to use, by name or number", metavar="CONTEXT,RESPONSE")
    flag(parser, "encoding", "the files' encoding, where it is neither UTF-8 nor UTF-16")
    flag(parser, "skip_bad_lines", "skip and count unreadable lines", action="store_true", default=None)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, ensure_ascii=False))
