"""The prompts that `generate` and `chat` are given."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from reloom.errors import UserError


def read_prompts(args: argparse.Namespace) -> list[str]:
    """Those of `-prompt`, each `-prompt_file` whole, then the lines of `-prompts` that are not blank."""
    prompts = args.prompt + [_read("-prompt_file", path, "Put the prompt in it") for path in args.prompt_file]
    if args.prompts is None:
        return prompts
    lines = _read("-prompts", args.prompts, "Put one on each line").split("\n")
    return prompts + [line for line in lines if line.strip()]


def _read(flag: str, path: str, remedy: str) -> str:
    from reloom.data.readers.decoding import UNDECODABLE, open_text
    from reloom.data.sources import Source

    name = "standard input" if path == "-" else path
    with tempfile.NamedTemporaryFile() as copy:  # A pipe cannot be read twice, as recognising its encoding needs.
        if path == "-":
            shutil.copyfileobj(sys.stdin.buffer, copy)
        elif Path(path).exists() and not Path(path).is_dir():
            with open(path, "rb") as file:
                shutil.copyfileobj(file, copy)
        else:
            problem = "is a folder" if Path(path).is_dir() else "does not exist"
            raise UserError(f"{flag} {name} {problem}. Give a text file, or use -prompt.")
        copy.flush()
        with open_text(Source(name, Path(copy.name), ".txt"), None, lambda count: None) as stream:
            text = stream.read()
    if UNDECODABLE in text:
        number = text.count("\n", 0, text.index(UNDECODABLE)) + 1
        raise UserError(f"{name}, line {number}: this is neither UTF-8 nor UTF-16. Save the prompts as UTF-8.")
    if not text.strip():
        raise UserError(f"{name} holds no prompts. {remedy}.")
    return text
