"""Greedy decoding of a bundle, through the Python API. Arguments: the bundle, and the number of new tokens."""

import json
import sys

import reloom
from benchmarks.workers.lora_task import QUESTION, time_decoding
from reloom.environment import prepare_process

if __name__ == "__main__":
    prepare_process()
    model = reloom.load(sys.argv[1])

    def write(count: int) -> int:
        return len(model.generate(QUESTION, temperature=0, min_tokens=count, max_tokens=count).tokens)

    print(json.dumps(time_decoding(write, int(sys.argv[2]))))
