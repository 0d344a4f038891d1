"""Commands in this process, on one tiny model in the working folder. It compiles as in training/test_runs.py."""

from pathlib import Path

from reloom.cli.main import main
from tests.runs import PAIRS, TRAINING
from tests.tiny import tiny_config

CONFIG = f"""{tiny_config("gpt2", TRAINING)}
sizes.n_layers = 1
sizes.dropout = 0.1
run.schedule = @lr_schedules.constant
lr_schedules.constant.value = 0.01
run.eval_every = 2
"""
STARTED_WITH = ("-config", "tiny.gin", "-train", "pairs.tsv", "-val", "val.tsv")


def prepare():
    Path("tiny.gin").write_text(CONFIG)
    write_pairs("pairs.tsv", PAIRS)
    write_pairs("val.tsv", [(f"So: {context}", response) for context, response in PAIRS[:16]])


def write_pairs(path, pairs):
    Path(path).write_text("".join(f"{context}\t{response}\n" for context, response in pairs))


def reloom(*arguments):
    return main(list(map(str, arguments)))


def train(*flags, folder="run"):
    return reloom("train", "-dir", folder, *STARTED_WITH, *flags)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))
