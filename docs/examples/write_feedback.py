"""Writes prefs.jsonl, thumbs.jsonl and sums.jsonl from model-written phrases. Their test files have others."""

import itertools
import json
import random
from pathlib import Path

# A shop's bot should answer what it knows, and not invent what it cannot see. Each list ends with the test's phrases.
UNSEEN = [
    ("Do you have {} in stock today?", "Yes, we have twelve {} left."),
    ("Where is my order of {}?", "Your {} will arrive on Friday."),
    ("How much are your {} this week?", "Our {} are five dollars."),
    ("Did you refund my {}?", "Yes, we refunded your {} today."),
    ("Which aisle has the {}?", "The {} are in aisle four."),
    ("Have my {} been shipped yet?", "Your {} were shipped this morning."),
    ("Are your {} on sale right now?", "Yes, all {} are half price."),
]
KNOWN = [
    ("What is the capital of {}?", "The capital of {} is {}."),
    ("Name the capital of {}.", "The capital of {} is {}."),
    ("Do you know the capital of {}?", "Yes, the capital of {} is {}."),
    ("Which city is the capital of {}?", "The capital of {} is {}."),
    ("Where does the government of {} sit?", "The government of {} sits in {}."),
]
ITEMS = "lamps chairs boots towels candles mugs gloves pens kettles rugs socks plates brushes tents hats clocks"
CAPITALS = (
    "France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Peru:Lima Kenya:Nairobi Norway:Oslo Cuba:Havana "
    "Greece:Athens Russia:Moscow China:Beijing Austria:Vienna Ireland:Dublin Poland:Warsaw Germany:Berlin "
    "Portugal:Lisbon Canada:Ottawa Sweden:Stockholm Thailand:Bangkok Hungary:Budapest Finland:Helsinki"
)
DECLINED = "I can't look that up. Please ask our staff."
SUMS = ["What is {} + {}?", "{} + {} = ?", "Add {} and {}.", "What is {} plus {}?"]
SUMS += ["Calculate {} + {}.", "Give the sum of {} and {}."]


def pairs(unseen: list, items: list[str], known: list, capitals: list[str], count: int) -> list[dict[str, str]]:
    declined = [(ask.format(item), DECLINED, invented.format(item)) for ask, invented in unseen for item in items]
    places = [capital.split(":") for capital in capitals]
    answered = [(ask.format(place[0]), answer.format(*place), DECLINED) for ask, answer in known for place in places]
    both = zip(random.sample(declined, count // 2), random.sample(answered, count // 2), strict=True)
    return [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for two in both for texts in two]


def marked(records: list[dict[str, str]]) -> list[dict[str, object]]:
    """One answer of each pair, as a user's thumbs would give."""
    sides = zip(records, itertools.cycle(["chosen", "chosen", "rejected", "rejected"]))
    return [{"prompt": x["prompt"], "completion": x[side], "label": side == "chosen"} for x, side in sides]


def sums(phrases: list[str], numbers: list[tuple[int, int]]) -> list[dict[str, object]]:
    return [{"prompt": random.choice(phrases).format(a, b), "total": a + b} for a, b in numbers]


random.seed(0)
items, capitals = ITEMS.split(), CAPITALS.split()
train = pairs(UNSEEN[:-2], items[:10], KNOWN[:-2], capitals[:14], 80)
test = pairs(UNSEEN[-2:], items[10:], KNOWN[-2:], capitals[14:], 24)
numbers = random.sample([(a, b) for a in range(1, 10) for b in range(1, 10)], 81)
files = {"prefs": train, "prefs-test": test, "thumbs": marked(train), "thumbs-test": marked(test)}
files |= {"sums": sums(SUMS[:-2], numbers[24:]), "sums-test": sums(SUMS[-2:], numbers[:24])}
for name, records in files.items():
    Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
