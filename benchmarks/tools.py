"""The steps of docs/tools.md: tunes SmolLM2-135M-Instruct on calls, scores it, and has the `openai` client use it.

A round trip counts if the streamed call is the expected one, and the answer to its result holds that result's number.
The test file's wordings and values are not in the training file; its four tools are.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import openai

from benchmarks.harness import ROOT, Result, main
from benchmarks.runs import reloom
from benchmarks.serving import server
from benchmarks.structured import MODEL
from tests.formats.llama_server import serving

KEYS = {"get_weather": "celsius", "set_timer": "id", "check_stock": "count", "book_table": "table"}
ROUND_TRIPS = 10


def round_trip(client: openai.OpenAI, record: dict[str, Any], number: int) -> bool:
    question, expected = record["messages"]
    wanted, messages = expected["tool_calls"][0]["function"], [question]
    request = {"model": "caller", "messages": messages, "tools": record["tools"], "temperature": 0, "max_tokens": 64}
    with client.chat.completions.stream(**request) as stream:
        message = stream.get_final_completion().choices[0].message
    calls = [{"name": x.function.name, "arguments": json.loads(x.function.arguments)} for x in message.tool_calls or ()]
    messages.append(message)
    for call in message.tool_calls or ():
        result = json.dumps({KEYS[call.function.name]: number})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    answer = (client.chat.completions.create(**request).choices[0].message if calls else message).content
    print(question["content"], calls, repr(answer), flush=True)
    return calls == [wanted] and str(number) in (answer or "")


def round_trips(name: str, url: str, folder: Path, count: int) -> Result:
    records = map(json.loads, (folder / "calls-test.jsonl").read_text().splitlines())
    calling = [record for record in records if "tool_calls" in record["messages"][1]][:count]
    with openai.OpenAI(base_url=url, api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False)) as client:
        right = sum(round_trip(client, record, number) for number, record in enumerate(calling, 51))
        plain = {"messages": [{"role": "user", "content": "What is the capital of Italy?"}], "max_tokens": 16}
        print("With no tools:", client.chat.completions.create(model="caller", **plain).choices[0].message.content)
    return Result(f"round trips, {name}", right, f"of {count}")


def measure(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, count = Path(scratch), 1 if quick else ROUND_TRIPS
        run, cache = folder / "caller", folder / "cache"
        subprocess.run([sys.executable, ROOT / "docs" / "examples" / "write_calls.py"], cwd=folder, check=True)
        data = ["-train", folder / "calls.jsonl", "-steps", 2 if quick else 96]
        reloom("train", "-init_from", MODEL, "-dir", run, *data, cache=cache)
        test = ["-val", folder / "calls-test.jsonl", *["-limit", 4] * quick]
        results = [Result("call_accuracy", reloom("evaluate", "-dir", run, *test, "-answers")["call_accuracy"])]
        with server(str(run), "-slots", 1) as (port, _):
            results.append(round_trips("reloom serve", f"http://127.0.0.1:{port}/v1", folder, count))
        with serving(reloom("export", "-dir", run, "-format", "gguf", "-out", folder / "gguf")["out"]) as peer:
            results.append(round_trips("llama-server", f"{peer.base_url}/v1", folder, count))
    return results


if __name__ == "__main__":
    main("tools", measure)
