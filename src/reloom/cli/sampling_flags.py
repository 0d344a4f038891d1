"""The flags that `generate` and `chat` share."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from reloom.cli.flags import add_json_flag, add_model_flags, flag, print_json
from reloom.data.examples import Prompt
from reloom.errors import UserError
from reloom.generation.settings import Sampling

if TYPE_CHECKING:
    from reloom.generation.api import Completion, Model

_SETTINGS = {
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


def add_generation_flags(parser: argparse.ArgumentParser, what: str) -> None:
    add_model_flags(parser)
    flag(parser, "prompt", f"a {what}; repeat the flag for more", action="append", default=[], metavar="TEXT")
    flag(parser, "prompts", f"a file with one {what} a line, or - for standard input", metavar="FILE")
    whole = (
        f"a file whose whole text is one {what.partition(' ')[0]}, or - for standard input; repeat the flag for more"
    )
    flag(parser, "prompt_file", whole, action="append", default=[], metavar="FILE")
    for name, (kind, metavar, description) in _SETTINGS.items():
        flag(parser, name, f"{description} (default: {getattr(Sampling, name)})", type=kind, metavar=metavar)
    flag(parser, "logit_bias", "add X to a token's logit; repeat the flag for more", action="append", metavar="ID=X")
    flag(parser, "ignore_eos", "forbid the end token, and so write all of -max_tokens", action="store_true")
    flag(parser, "logprobs", "with -json: each token's log probability, and the N likeliest", type=int, metavar="N")
    flag(parser, "stop", "end before this text; repeat the flag for more", action="append", metavar="TEXT")
    flag(parser, "seed", "makes sampling repeatable (default: a new one each time)", type=int, metavar="N")
    flag(parser, "devices", "split the model over this many devices (default: 1)", type=int, default=1, metavar="N")
    add_max_length_flag(parser)
    add_system_flag(parser)
    add_json_flag(parser)


def add_max_length_flag(parser: argparse.ArgumentParser) -> None:
    description = "the most tokens that the model sees; more than in training needs a model with no position table"
    flag(parser, "max_length", f"{description} (default: as trained)", type=int, metavar="N")


def add_system_flag(parser: argparse.ArgumentParser) -> None:
    flag(parser, "system", "the system turn, or '' for none (default: the one it was trained with)", metavar="TEXT")


def add_history_flag(parser: argparse.ArgumentParser) -> None:
    description = "the most earlier turns that the model is shown (default: as many as its training data had)"
    flag(parser, "history", description, type=int, metavar="N")


def read_sampling(args: argparse.Namespace) -> dict[str, Any]:
    """The checked keywords for `generate` and `stream`."""
    names = [field.name for field in dataclasses.fields(Sampling)]
    given = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    given["logit_bias"] = dict(map(_read_bias, args.logit_bias or ()))
    if args.logprobs is not None and not args.json:
        raise UserError("-logprobs are printed only as JSON. Add -json.")
    given.setdefault("max_tokens", max(Sampling.max_tokens, args.min_tokens or 0))
    Sampling(**given)
    return given


def _read_bias(entry: str) -> tuple[int, float]:
    token, _, bias = entry.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise UserError(f"-logit_bias takes a token's id and a number, as in 42=-5, not {entry!r}.") from None


def load_flagged_model(args: argparse.Namespace) -> "Model":
    from reloom.generation.api import Model, load_for_generation, with_system

    loaded = load_for_generation(args.dir, args.checkpoint, args.trust_code, args.devices, args.max_length)
    return Model(with_system(loaded, args.system))


def print_stream(model: "Model", prompt: Prompt, sampling: dict[str, Any]) -> str:
    """Prints a completion as it is written, and returns it."""
    pieces, text = model.stream(prompt, **sampling), ""
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
            text += piece
    finally:
        print(flush=True)
    return text


def print_completions(completions: "list[Completion]") -> None:
    records = map(dataclasses.asdict, completions)
    print_json({"completions": [{key: value for key, value in r.items() if value is not None} for r in records]})
