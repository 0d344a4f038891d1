"""`reloom generate`."""

import argparse

from reloom.cli import flags
from reloom.cli.flags import flag, read_prompts
from reloom.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_generation_flags(parser, "prompt")
    flag(parser, "document", "a text of any length that each prompt asks about; it is read once", metavar="FILE")
    flag(parser, "echo", "put the prompt before the text, and its tokens before the -logprobs", action="store_true")


def run(args: argparse.Namespace) -> None:
    sampling, prompts = flags.read_sampling(args), read_prompts(args)
    document = (
        None if args.document is None else flags.read_text("-document", args.document, "Give the text to ask about")
    )
    if document and not (prompts or args.prompts):
        raise UserError("-document needs a question. Give -prompt or -prompts.")
    model = flags.load_flagged_model(args)
    prompts += flags.table_prompts(args, model)
    if not prompts and model.loaded.kind == "pairs":
        raise UserError("this model was trained on pairs, so it needs a context to answer. Give -prompt or -prompts.")
    if args.system and model.loaded.kind == "text":
        raise UserError("this model continues text, which has no system turn. Leave out -system, or use reloom chat.")
    prompts = prompts or [""]
    completions = model.ask(document, prompts, **sampling) if document else model.completions(prompts, **sampling)
    if args.json:
        flags.print_completions(list(completions))
    elif len(prompts) == 1 and not (document or args.tools):
        flags.print_stream(model, prompts[0], sampling)
    else:
        for completion in completions:
            flags.print_answer(completion)
