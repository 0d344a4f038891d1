"""Tiny training runs through the real command."""

import json
from pathlib import Path

from reloom.cli.main import main
from tests.tiny import tiny_config

PAIRS = [(f"What follows {n}?" + " Tell me." * (n % 3), f"It is {n + 1}" + "!" * (n % 5)) for n in range(40)]
TRAINING = """
tokenizer.vocab_size = 300
run.steps = 4
run.batch_size = 4
run.warmup_steps = 1
run.learning_rate = 0.01
run.report_every = 1
run.samples = 0
run.activation_megabytes = 0  # Or models this small would never reverse.
"""


def tiny_arguments(folder, name="gpt2", *flags, pairs=PAIRS, gin=""):
    """Writes a config and pairs beside `folder`, and returns the arguments of `reloom train` for them."""
    folder = Path(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    config, data = folder.with_name(f"{folder.name}.gin"), folder.with_name(f"{folder.name}.tsv")
    config.write_text(tiny_config(name) + TRAINING + gin + "\n", encoding="utf-8")
    data.write_text("".join(f"{context}\t{response}\n" for context, response in pairs), encoding="utf-8")
    return ["train", *map(str, ["-dir", folder, "-config", config, "-train", data, "-val", data, *flags])]


def train_tiny(folder, name="gpt2", *flags, **options):
    assert main(tiny_arguments(folder, name, *flags, **options)) == 0
    return Path(folder)


def read_metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
