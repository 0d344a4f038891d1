"""`reloom prepare`."""

import argparse

from reloom.api.flags import DATA, config_from
from reloom.cli.flags import add_dir_flag, add_flags, add_json_flag, print_json
from reloom.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dir_flag(parser)
    add_flags(parser, DATA)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.config.layering import draft
    from reloom.store.run_data import locations_for, prepare_run, suited_to_labels
    from reloom.store.run_folder import RunFolder

    given, folder = config_from(vars(args)), RunFolder(args.dir)
    with folder.claim():
        run = draft(given, folder.read_spec(), has_trained := folder.has_checkpoints())
        template = folder.read_template() if has_trained else None
        locations = locations_for(run, folder)
        tokenizer, train, val = prepare_run(suited_to_labels(run, given, locations), folder, locations, template)
        if template is None or template.tokenizer.files() != tokenizer.files():  # Writing upgrades a run's format.
            folder.write_tokenizer(tokenizer)
    say(
        f"Prepared {len(train):,} examples ({train.n_tokens:,} tokens) to train and {len(val):,} ({val.n_tokens:,}) "
        f"to validate, with a vocabulary of {tokenizer.vocab_size:,}, in {folder.path}."
    )
    if args.json:
        sizes = {
            name: {"examples": len(cache), "tokens": cache.n_tokens} for name, cache in (("train", train), ("val", val))
        }
        print_json({"kind": train.kind, "vocab_size": tokenizer.vocab_size, **sizes})
