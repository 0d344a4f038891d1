"""`reloom generate`."""

import argparse

from reloom.cli import flags
from reloom.cli.flags import flag, read_prompts
from reloom.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_generation_flags(parser, "prompt")
    flag(parser, "echo", "put the prompt before the text, and its tokens before the -logprobs", action="store_true")


def run(args: argparse.Namespace) -> None:
    sampling, prompts = flags.read_sampling(args), read_prompts(args)
    model = flags.load_flagged_model(args)
    if not prompts and model.loaded.kind == "pairs":
        raise UserError("this model was trained on pairs, so it needs a context to answer. Give -prompt or -prompts.")
    if args.system and model.loaded.kind == "text":
        raise UserError("this model continues text, which has no system turn. Leave out -system, or use reloom chat.")
    prompts = prompts or [""]
    if args.json:
        flags.print_completions(model.generate(prompts, **sampling))
    elif len(prompts) == 1:
        flags.print_stream(model, prompts[0], sampling)
    else:
        for completion in model.completions(prompts, **sampling):
            print(completion.text, flush=True)
