"""Writes the synthetic sample: `python data/make_sample.py`. The same seed gives the same files.

Validation asks each fact in a wording that training never uses for that fact, and asks for details of
statements that training never makes. So right answers need more than remembering lines.
"""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

Pair = tuple[str, str]


def table(text: str) -> list[list[str]]:
    return [entry.split() for entry in text.split(",")]


def successors(text: str) -> list[list[str]]:
    names = text.split()
    return [list(pair) for pair in zip(names, names[1:] + names[:1], strict=True)]


CAPITALS = table(
    "France Paris, Japan Tokyo, Italy Rome, Spain Madrid, Egypt Cairo, Kenya Nairobi, Peru Lima, Norway Oslo, "
    "Greece Athens, Canada Ottawa, Cuba Havana, Poland Warsaw, Ireland Dublin, Austria Vienna, Portugal Lisbon, "
    "Germany Berlin, Thailand Bangkok, Finland Helsinki, Ghana Accra, Nepal Kathmandu"
)
YOUNG = table(
    "cat kitten, dog puppy, cow calf, sheep lamb, horse foal, duck duckling, goat kid, bear cub, frog tadpole, "
    "pig piglet, deer fawn, goose gosling, kangaroo joey, swan cygnet"
)
OPPOSITES = table(
    "hot cold, big small, fast slow, early late, wet dry, full empty, loud quiet, rich poor, strong weak, "
    "clean dirty, happy sad, thick thin, high low, wide narrow"
)
DAYS = successors("Monday Tuesday Wednesday Thursday Friday Saturday Sunday")
MONTHS = successors("January February March April May June July August September October November December")

# Facts, the ways to ask for one, and the answer.
TOPICS = [
    (
        CAPITALS,
        "What is the capital of {}?/Which city is the capital of {}?/Name the capital of {}./"
        "Tell me the capital of {}./Do you know the capital of {}?/I forget the capital of {}.",
        "The capital is {}.",
    ),
    (
        YOUNG,
        "What is a baby {} called?/What do you call a baby {}?/What is a young {} called?/"
        "Tell me the word for a baby {}./Do you know the word for a young {}?/What do we call a young {}?",
        "It is called a {}.",
    ),
    (
        OPPOSITES + [pair[::-1] for pair in OPPOSITES],
        "What is the opposite of {}?/Which word is the opposite of {}?/Name the opposite of {}./"
        "Tell me the opposite of {}./Do you know the opposite of {}?/I need the opposite of {}.",
        "The opposite is {}.",
    ),
    (
        DAYS + MONTHS,
        "What comes after {}?/What follows {}?/Tell me what comes after {}./"
        "Do you know what follows {}?/What is next after {}?/Tell me what follows {}.",
        "Next comes {}.",
    ),
]
OPENINGS = ["", "Hello! ", "Hi there. ", "One question. ", "Help me out. ", "Good morning. ", "Quick quiz. "]

NAMES = ["Mia", "Omar", "Lena", "Ravi", "Sofia", "Ken", "Amara", "Hugo", "Yuna", "Ivan", "Nora", "Diego"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "purple", "pink", "brown", "grey"]
THINGS = ["kite", "hat", "book", "cup", "scarf", "ball", "lamp", "bag", "coat", "drum", "pen", "clock"]
PLACES = ["kitchen", "garden", "car", "attic", "park", "library", "office", "hall", "garage", "shed"]
TIMES = ["Today", "Yesterday", "Last night", "This morning"]
# A question about a statement, and its answer.
DETAILS = [
    ("Who left it?", "It was {name}."),
    ("What colour is it?", "It is {colour}."),
    ("Where is it?", "It is in the {place}."),
    ("What was left?", "It was a {thing}."),
]
TRAIN_STATEMENTS, VAL_STATEMENTS = 2400, 120


def facts(rng: random.Random) -> tuple[list[Pair], list[Pair]]:
    train, val = [], []
    for entries, wordings, answer in TOPICS:
        for subject, value in entries:
            held, *others = rng.sample(wordings.split("/"), wordings.count("/") + 1)
            val.append((held.format(subject), answer.format(value)))
            for wording, opening in itertools.product(others, OPENINGS):
                train.append((opening + wording.format(subject), answer.format(value)))
    return train, val


def details(rng: random.Random, count: int) -> Iterator[Pair]:
    for name, colour, thing, place in rng.sample(list(itertools.product(NAMES, COLOURS, THINGS, PLACES)), count):
        question, answer = rng.choice(DETAILS)
        statement = f"{rng.choice(TIMES)} {name} left a {colour} {thing} in the {place}."
        yield f"{statement} {question}", answer.format(name=name, colour=colour, thing=thing, place=place)


def make_sample(seed: int = 0) -> dict[str, str]:
    rng = random.Random(seed)
    train, val = facts(rng)
    statements = list(details(rng, TRAIN_STATEMENTS + VAL_STATEMENTS))
    files = {
        "context-train.txt": train + statements[VAL_STATEMENTS:],
        "context-val.txt": val + statements[:VAL_STATEMENTS],
    }
    return {
        name: "".join(f"{context}\t{response}\n" for context, response in rng.sample(pairs, len(pairs)))
        for name, pairs in files.items()
    }


if __name__ == "__main__":
    for file_name, content in make_sample().items():
        Path(__file__).with_name(file_name).write_bytes(content.encode())
