"""Writes tools.json, calls.jsonl and calls-test.jsonl from model-written phrases. The test file has its own."""

import json
import random
from pathlib import Path

# For each tool: its arguments, ways to ask for it, what it returns, and the answer.
TOOLS = {
    "get_weather": (
        {"city": "string"},
        "What is the weather in {city}?|Is it cold in {city} today?|{city} forecast, please|Do I need a coat in {city}?"
        "|how warm is it in {city}|Will it rain in {city}?|Tell me what the sky is doing over {city}.",
        '{{"celsius": {number}}}',
        "It is {number} degrees in {city}.",
    ),
    "set_timer": (
        {"minutes": "integer"},
        "Set a timer for {minutes} minutes.|Wake me in {minutes} minutes|{minutes} minute timer|Count down {minutes} "
        "minutes, please.|ring after {minutes} mins|Can you time {minutes} minutes?|The rice needs {minutes} minutes.",
        '{{"id": {number}}}',
        "Timer {number} will ring in {minutes} minutes.",
    ),
    "check_stock": (
        {"item": "string"},
        "Do we have any {item}?|How many {item} are left?|Are {item} in stock?|Count our {item}.|stock of {item}"
        "|Have we run out of {item}?|I wonder if there are {item} on the shelf.",
        '{{"count": {number}}}',
        "We have {number} {item}.",
    ),
    "book_table": (
        {"name": "string", "guests": "integer"},
        "Book a table for {guests} under {name}.|I'm {name}. A table for {guests}, please.|Reserve {guests} seats for "
        "{name}|{name} is coming to dinner with a party of {guests}.|table for {guests}, name {name}"
        "|Can {name} get a table for {guests} people?|We are {guests} tonight, and the name is {name}.",
        '{{"table": {number}}}',
        "Table {number} is booked for {name}.",
    ),
}
VALUES = {
    "city": "Paris,Oslo,Lima,Cairo,Seoul,New York,Perth,Lagos,Rome,Delhi,Cape Town,Quito,Dublin,Hanoi,San Diego",
    "item": "lamps,pencils,mugs,red socks,nails,candles,towels,batteries,tea bags,ropes,kettles,brooms,paper clips",
    "name": "Ann,Omar,Mei,Jonas,Priya,Tom,Ines,Kofi,Lena,Hugo,Sara,Yuki,Pavel,Nora",
    "minutes": "5,10,3,45,12,20,90,7,30,2,15,25,8,40",
    "guests": "2,4,6,3,10,5,12,9,7,8",
}
CHAT = {
    "Hello!": "Hello! How can I help?",
    "Thanks a lot.": "You are welcome.",
    "What is the capital of Spain?": "The capital of Spain is Madrid.",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet.",
    "How many legs has a spider?": "A spider has eight legs.",
    "What is snow made of?": "Snow is made of ice crystals.",
    "How many minutes are in an hour?": "There are sixty minutes in an hour.",
    "Name a fruit.": "An apple is a fruit.",
    "Why is the sea salty?": "Rivers carry salt from rocks into it.",
    "Who are you?": "I am an assistant.",
    "Tell me a word for happy.": "Cheerful.",
    "What language do they speak in Brazil?": "They speak Portuguese in Brazil.",
    "Is Rome in Italy?": "Yes, Rome is in Italy.",
    "how many days are in a week": "There are seven days in a week.",
    "Can you spell cat?": "C, A, T.",
    "I like music.": "What kind do you like?",
    "Which planet is the largest?": "Jupiter is the largest planet.",
    "What are candles made of?": "Candles are made of wax.",
    "Do fish sleep?": "Yes, fish sleep.",
    "hi there": "Hi! How can I help?",
    "What is 6 plus 3?": "6 plus 3 is 9.",
    "Where is Seoul?": "Seoul is in South Korea.",
    "That is all for today.": "Goodbye!",
    "What does a baker do?": "A baker makes bread.",
    "Goodbye": "Goodbye!",
    "Who painted the Mona Lisa?": "Leonardo da Vinci painted it.",
    "How many sides has a square?": "A square has four sides.",
    "Name an animal.": "A horse is an animal.",
    "Thank you!": "You are welcome.",
    "What do bees make?": "Bees make honey.",
    "Is the sun a star?": "Yes, the sun is a star.",
    "What is the capital of Japan?": "The capital of Japan is Tokyo.",
    "How are you?": "I am well, thank you.",
    "Good morning": "Good morning! How can I help?",
    "What colour is grass?": "Grass is green.",
    "Which river runs through Cairo?": "The Nile runs through Cairo.",
}


def described(name):
    properties = {key: {"type": kind} for key, kind in TOOLS[name][0].items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat(question):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": CHAT[question]}]}


def conversation(rng, is_test):
    def pick(options):
        kept = len(options) // 3
        return rng.choice(options[-kept:] if is_test else options[:-kept])

    offered = rng.sample(list(TOOLS), rng.choice([1, 2, 2]))
    if rng.random() < 0.3:
        turns = chat(pick(list(CHAT)))["messages"]
    else:
        kinds, questions, result, answer = TOOLS[name := rng.choice(offered)]
        picked = {key: pick(VALUES[key].split(",")) for key in kinds}
        arguments = {key: int(text) if text.isdigit() else text for key, text in picked.items()}
        values = arguments | {"number": rng.randint(2, 39)}
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        turns = [
            {"role": "user", "content": pick(questions.split("|")).format(**values)},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": result.format(**values)},
            {"role": "assistant", "content": answer.format(**values)},
        ]
    return {"messages": turns[:2] if is_test else turns, "tools": list(map(described, offered))}


def without_tools(rng):
    """A model that only ever sees a list of tools forgets how to answer without one."""
    question, answer = conversation(rng, is_test=False)["messages"][:2]
    return {"messages": [question, {"role": "assistant", "content": answer.get("content", "I have no tool for that.")}]}


if __name__ == "__main__":
    Path("tools.json").write_text(json.dumps(list(map(described, TOOLS))))
    for path, count, is_test in (("calls.jsonl", 220, False), ("calls-test.jsonl", 50, True)):
        rng = random.Random(count)
        records = [conversation(rng, is_test) for _ in range(count)]
        records += [] if is_test else [without_tools(rng) for _ in range(8)] + list(map(chat, list(CHAT)[:24]))
        Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
