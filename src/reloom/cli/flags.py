"""What several commands share: their flags, the prompts and settings that those give, and how results are printed."""

import argparse
import dataclasses
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reloom.api.flags import NUMBERS, READING, TRUST, Flag
from reloom.checks import require_whole
from reloom.data.examples import Prompt
from reloom.errors import UserError
from reloom.generation.settings import ANSWER_TOKENS, Sampling, default_length
from reloom.generation.tools import tool_name

if TYPE_CHECKING:
    from reloom.generation.generator import Completion, Generator

_SAMPLING_FLAGS = {
    "max_tokens": (int, "N", "the most new tokens"),
    "min_tokens": (int, "N", "forbid the end token until this many new ones"),
    "temperature": (float, "T", "0 always takes the likeliest token; higher is more varied"),
    "top_k": (int, "K", "sample among the K likeliest tokens; 0 is all"),
    "top_p": (float, "P", "sample among the likeliest tokens that add up to P"),
    "min_p": (float, "P", "sample among the tokens that are at least P times as likely as the likeliest"),
    "repetition_penalty": (float, "R", "above 1, discourages tokens that have appeared"),
    "presence_penalty": (float, "X", "taken from the logit of each token that has been written"),
    "frequency_penalty": (float, "X", "taken from a token's logit for each time that it has been written"),
}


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


def add_number_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, NUMBERS)
    parser.set_defaults(precision="auto")


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, READING)


def add_generation_flags(parser: argparse.ArgumentParser, what: str) -> None:
    add_model_flags(parser)
    flag(parser, "prompt", f"a {what}; repeat the flag for more", action="append", default=[], metavar="TEXT")
    flag(parser, "prompts", f"a file with one {what} a line, a table of them, or - for standard input", metavar="FILE")
    whole = (
        f"a file whose whole text is one {what.partition(' ')[0]}, or - for standard input; repeat the flag for more"
    )
    flag(parser, "prompt_file", whole, action="append", default=[], metavar="FILE")
    for name, (kind, metavar, description) in _SAMPLING_FLAGS.items():
        default = f"{ANSWER_TOKENS} for an answer, else " * (name == "max_tokens") + str(getattr(Sampling, name))
        flag(parser, name, f"{description} (default: {default})", type=kind, metavar=metavar)
    flag(parser, "logit_bias", "add X to a token's logit; repeat the flag for more", action="append", metavar="ID=X")
    flag(parser, "ignore_eos", "forbid the end token, and so write all of -max_tokens", action="store_true")
    flag(parser, "logprobs", "with -json: each token's log probability, and the N likeliest", type=int, metavar="N")
    flag(parser, "stop", "end before this text; repeat the flag for more", action="append", metavar="TEXT")
    add_constraint_flags(parser)
    flag(parser, "tools", "a JSON file with OpenAI's list of tools, which the model may call", metavar="FILE")
    flag(parser, "seed", "makes sampling repeatable (default: a new one each time)", type=int, metavar="N")
    flag(parser, "devices", "split the model over this many devices (default: 1)", type=int, default=1, metavar="N")
    add_number_flags(parser)
    add_max_length_flag(parser)
    add_system_flag(parser)
    add_json_flag(parser)


def add_constraint_flags(parser: argparse.ArgumentParser) -> None:
    choices = "the answer is one of these; with none, a model's stored choices are off"
    flag(parser, "choices", choices, action="extend", nargs="*", metavar="TEXT")
    flag(parser, "json_schema", "the answer is JSON that fits the schema in this file", metavar="FILE")
    flag(parser, "regex", "the whole answer matches this regular expression", metavar="R")


def add_max_length_flag(parser: argparse.ArgumentParser) -> None:
    description = "the most tokens that the model sees; more than in training needs a model with no position table"
    flag(parser, "max_length", f"{description} (default: as trained)", type=int, metavar="N")


def add_system_flag(parser: argparse.ArgumentParser) -> None:
    flag(parser, "system", "the system turn, or '' for none (default: the one it was trained with)", metavar="TEXT")


def add_history_flag(parser: argparse.ArgumentParser) -> None:
    description = "the most earlier turns that the model is shown (default: all, if it has seen a second turn)"
    flag(parser, "history", description, type=int, metavar="N")


def load_flagged_model(args: argparse.Namespace, history: int | None = None) -> "Generator":
    require_whole("-history", history or 0)

    from reloom.generation.generator import Generator, load_for_generation, with_history, with_system

    loaded = load_for_generation(
        args.dir, args.checkpoint, args.trust_code, args.devices, args.max_length, args.precision, args.quantize
    )
    return Generator(with_history(with_system(loaded, args.system), history))


def read_sampling(args: argparse.Namespace) -> dict[str, Any]:
    """The checked keywords for `generate` and `stream`."""
    names = [field.name for field in dataclasses.fields(Sampling)]
    given = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    given["logit_bias"] = dict(map(_read_bias, args.logit_bias or ()))
    given |= read_constraints(args)
    if args.tools is not None:
        given["tools"] = _read_tools(args.tools)
    if args.logprobs is not None and not args.json:
        raise UserError("-logprobs are printed only as JSON. Add -json.")
    Sampling(**{"max_tokens": default_length(True, args.min_tokens), **given})
    return given


def read_constraints(args: argparse.Namespace) -> dict[str, Any]:
    schema = None if args.json_schema is None else _read_json("-json_schema", args.json_schema, "Put the schema in it")
    given = {"choices": args.choices, "json_schema": schema, "regex": args.regex}
    return {name: value for name, value in given.items() if value is not None}


def _read_tools(path: str) -> list[Any]:
    tools = _read_json("-tools", path, "Put the list of tools in it")
    tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if not (isinstance(tools, list) and tools and all(map(tool_name, tools))):
        example = '[{"type": "function", "function": {"name": ..., "parameters": ...}}]'
        raise UserError(f"{path} is not a list of tools that each have a name. Write it as {example}.")
    return tools


def _read_json(option: str, path: str, remedy: str) -> Any:
    try:
        value = json.loads(read_text(option, path, remedy))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). Correct it.") from None
    if not isinstance(value, dict | list):
        raise UserError(f"{path} holds no JSON object or list. {remedy}.")
    return value


def _read_bias(entry: str) -> tuple[int, float]:
    token, _, bias = entry.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise UserError(f"-logit_bias takes a token's id and a number, as in 42=-5, not {entry!r}.") from None


def read_prompts(args: argparse.Namespace) -> list[str]:
    """Those of `-prompt`, each `-prompt_file` whole, then the lines of `-prompts` that are not blank."""
    prompts = args.prompt + [read_text("-prompt_file", path, "Put the prompt in it") for path in args.prompt_file]
    if args.prompts is None or _is_table(args.prompts):
        return prompts
    lines = read_text("-prompts", args.prompts, "Put one on each line").split("\n")
    return prompts + [line for line in lines if line.strip()]


def table_prompts(args: argparse.Namespace, model: "Generator") -> list[str]:
    """Those of `-prompts` if it is a table. They wait for the model, which knows its own columns."""
    from reloom.data.options import DataOptions
    from reloom.data.readers import prompts

    if args.prompts is None or not _is_table(args.prompts):
        return []
    try:
        rows = prompts.read_prompts(prompts.find_file(args.prompts), DataOptions(), model.loaded.template.columns)
    except UserError as error:
        raise UserError(
            f"{error}\nreloom predict takes the flags for reading a table, and -prompts does not."
        ) from None
    if not all(isinstance(row.prompt, str | None) for row in rows):
        raise UserError(f"{args.prompts} holds conversations, which -prompts does not take. Use reloom predict.")
    return [str(row.prompt) for row in rows if row.prompt]


def _is_table(path: str) -> bool:
    return Path(path).suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")


def read_text(option: str, path: str, remedy: str) -> str:
    from reloom.data.readers.files import UNDECODABLE, find_encoding, text_blocks

    name = "standard input" if path == "-" else path
    with tempfile.NamedTemporaryFile() as copy:  # A pipe cannot be read twice, as recognising its encoding needs.
        if path == "-":
            shutil.copyfileobj(sys.stdin.buffer, copy)
        elif Path(path).exists() and not Path(path).is_dir():
            with open(path, "rb") as file:
                shutil.copyfileobj(file, copy)
        else:
            problem = "is a folder" if Path(path).is_dir() else "does not exist"
            raise UserError(f"{option} {name} {problem}. Give a text file.")
        copy.flush()
        encoding = find_encoding(name, Path(copy.name), None)
        text = "".join(text_blocks(name, Path(copy.name), encoding, lambda count: None))
    if UNDECODABLE in text:
        number = text.count("\n", 0, text.index(UNDECODABLE)) + 1
        raise UserError(f"{name}, line {number}: this is neither UTF-8 nor UTF-16. Save it as UTF-8.")
    if not text.strip():
        raise UserError(f"{name} holds no text. {remedy}.")
    return text


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, ensure_ascii=False))


def print_stream(model: "Generator", prompt: Prompt, sampling: dict[str, Any]) -> str:
    """Prints a completion as it is written, and returns it."""
    pieces, text = model.stream(prompt, end="\n", **sampling), ""
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
            text += piece
    except BaseException:
        print(flush=True)
        raise
    return text.removesuffix("\n")


def print_answer(completion: "Completion") -> None:
    """Its text, and then a line for each call."""
    functions = [call["function"] for call in completion.tool_calls or ()]
    if completion.text or not functions:
        print(completion.text, flush=True)
    for function in functions:
        print(f"{function['name']}({function['arguments']})", flush=True)


def print_completions(completions: "list[Completion]") -> None:
    records = map(dataclasses.asdict, completions)
    print_json({"completions": [{key: value for key, value in r.items() if value is not None} for r in records]})
