"""Generates text from `reloom export -format stablehlo`, with only JAX, SentencePiece and safetensors.

python generate.py FOLDER -prompt "Hello" [-max_tokens N] [-temperature 0] [-seed 0] [-json]
"""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy


def gumbel_noise(seed: int, place: int, size: int) -> np.ndarray:
    """Reloom's own noise, so that a seed gives the same text here: one draw, hashed with each id."""
    draw = np.uint32(jax.random.bits(jax.random.fold_in(jax.random.key(seed), place), dtype=jnp.uint32))
    bits = np.arange(size, dtype=np.uint32) * 0x9E3779B1 + draw
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13) ^ draw) * 0xC2B2AE35
    return -np.log(-np.log((np.float32((bits ^ (bits >> 16)) >> 9) + 0.5) / 2**23))


class Model:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, json.loads((folder / "export.json").read_bytes())
        if (self.record["format"], self.record["format_version"]) != ("reloom-stablehlo", 1):
            raise SystemExit(f"{folder} is not a StableHLO export of format version 1.")
        weights = safetensors.numpy.load_file(folder / "model.safetensors")
        self._weights = [jax.device_put(weights[name]) for name in self.record["weights"]]
        self._programs = {}

    def prefill(self, tokens: list[int]) -> tuple[np.ndarray, list]:
        """The logits after `tokens`, and their cache."""
        width = min(width for width in self.record["prefill_widths"] if width >= len(tokens))
        row = np.int32([tokens + [self.record["special_ids"]["pad"]] * (width - len(tokens))])
        return self._call(f"prefill-{width}", row, np.int32([len(tokens)]))

    def decode(self, cache: list, token: int, position: int) -> tuple[np.ndarray, list]:
        """The logits after one more token. It uses `cache` up and returns the next."""
        return self._call("decode", np.int32([token]), np.int32([position]), *cache)

    def _call(self, name: str, *inputs: np.ndarray) -> tuple[np.ndarray, list]:
        arguments = (*self._weights, *inputs)
        if name not in self._programs:
            # jax.export.deserialize would need flatbuffers, so the module goes into a blank export of its signature.
            outputs = self.record["outputs"]
            blank = jax.jit(lambda *_: [jnp.zeros(o["shape"], o["dtype"]) for o in outputs], keep_unused=True)
            program = dataclasses.replace(
                jax.export.export(blank, platforms=self.record["platforms"])(*arguments),
                mlir_module_serialized=(self.folder / f"{name}.mlirbc").read_bytes(),
                calling_convention_version=self.record["calling_convention_version"],
            )
            self._programs[name] = jax.jit(program.call, donate_argnums=range(len(self._weights) + 2, len(arguments)))
        logits, *cache = self._programs[name](*arguments)
        return np.array(logits)[0], cache

    def generate(
        self, context: list[int], temperature: float = 0.0, seed: int = 0, framing: list[list[int]] | None = None
    ) -> Iterator[int]:
        """The new ids, up to an end token. When the window is full, a tail of it is read afresh."""
        window, written, count = self.record["window"], [], 0
        ends = self.record.get("end_ids", [self.record["special_ids"]["end"]])
        prefix, suffix = framing or self.record.get("framing", (window["prefix"], window["suffix"]))
        must_slide = (
            len(prefix + context + suffix) > len(window["prefix"] + window["suffix"]) + window["longest_prompt"]
        )
        while True:
            if must_slide:
                tail = (context + written)[max(len(context + written) - window["kept"], 0) :]
                cut = max(len(tail) - len(written), 0) if window["keeps_response"] else len(tail)
                prefix, context, suffix, written = window["prefix"], tail[:cut], window["suffix"], tail[cut:]
            prompt = prefix + context + suffix or [self.record["special_ids"]["start"]]
            logits, cache = self.prefill(prompt + written)
            while True:
                logits[self.record["banned_ids"]] = -np.inf
                if temperature:
                    logits = (logits - logits.max()) / temperature + gumbel_noise(seed, count, logits.size)
                if (token := int(logits.argmax())) in ends:
                    return
                yield token
                written, count = [*written, token], count + 1
                if must_slide := len(prompt + written) > window["size"] or len(written) >= window["longest_response"]:
                    break
                logits, cache = self.decode(cache, token, len(prompt + written) - 1)


class Text:
    """Text to ids and back, as in training."""

    def __init__(self, folder: Path, record: dict) -> None:
        self._rules, self._is_response = record["text"], record["kind"] == "pairs"
        if self._rules["file"] == "tokenizer.json":  # From Hugging Face.
            import tokenizers

            self._imported = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            self._imported.no_truncation()
            self._imported.no_padding()
        else:
            import sentencepiece

            self._imported = None
            self._pieces = sentencepiece.SentencePieceProcessor(model_proto=(folder / self._rules["file"]).read_bytes())

    def frame(self, text: str) -> tuple[list[int], list[list[int]] | None]:
        """The ids of a prompt, and those before and after it if they are not the usual ones."""
        rules = self._rules
        if rules.get("blank") and not text.strip():
            return rules["blank"][1], rules["blank"][::2]
        if "after" not in rules:
            return self.encode(rules.get("before", "") + text), None
        # A chat template is encoded whole. Control tokens that the text spells are broken, so that they stay text.
        text = text.strip() if rules["trims"] else text
        for pattern, replacement in rules["escapes"]:
            text = re.sub(pattern, replacement, text)
        self._imported.encode_special_tokens = False
        whole = self._imported.encode(rules["before"] + text + rules["after"], add_special_tokens=False)
        first = sum(end <= len(rules["before"]) for _, end in whole.offsets)
        last = max(first, sum(start < len(rules["before"] + text) for start, _ in whole.offsets))
        return whole.ids[first:last], [whole.ids[:first], whole.ids[last:]]

    def encode(self, text: str) -> list[int]:
        if self._imported:
            self._imported.encode_special_tokens = True
            return self._imported.encode(text, add_special_tokens=False).ids
        if symbols := self._rules["symbols"]:
            spellings = {meaning: symbol for symbol, meaning in symbols.items()} | {s: s for s in symbols}
            pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
            text = re.sub(pattern, lambda match: spellings[match[0]], text)
        mark = self._rules["literal_mark_ids"]  # SentencePiece would read a literal U+2581 as a space.
        parts = text.split("▁") if mark else [text]
        return [token for part in parts for token in mark + self._pieces.encode(part)][len(mark) :]

    def decode(self, ids: list[int], prompt: str) -> str:
        # The library's byte fallback would replace a whole run of bytes if one character in it were unfinished.
        if self._imported and not self._rules.get("json_byte_fallback"):
            text = self._imported.decode(ids)
        else:
            text = b"".join(map(self._bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._rules["adds_space"] and (self._is_response or not prompt) else text

    def _bytes(self, token: int) -> bytes:
        piece = self._imported.id_to_token(token) if self._imported else self._pieces.id_to_piece(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece) if self._imported else self._pieces.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return self._rules["symbols"].get(piece, piece.replace("▁", " ")).encode()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-prompt", "--prompt", default="")
    parser.add_argument("-max_tokens", "--max_tokens", type=int, help="by default 4096 for an answer, else 128")
    parser.add_argument("-temperature", "--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("-seed", "--seed", type=int, default=0)
    parser.add_argument("-json", "--json", action="store_true", help="print the ids too")
    args = parser.parse_args(argv)
    if not (args.folder / "export.json").is_file():
        parser.error(f"{args.folder} has no export.json; make it with `reloom export -format stablehlo`")
    if (
        (args.max_tokens is not None and args.max_tokens < 1)
        or not 0 <= args.temperature < np.inf
        or not 0 <= args.seed < 2**31
    ):
        parser.error("-max_tokens must be 1 or more, -temperature 0 or more, and -seed from 0 to 2**31 - 1")
    model = Model(args.folder)
    text = Text(args.folder, model.record)
    context, framing = text.frame(args.prompt)
    stream = model.generate(context, args.temperature, args.seed, framing)
    most = args.max_tokens or (4096 if model.record["kind"] == "pairs" else 128)
    tokens = [token for _, token in zip(range(most), stream, strict=False)]
    answer = text.decode(tokens, args.prompt)
    print(json.dumps({"prompt": args.prompt, "text": answer, "tokens": tokens}) if args.json else answer)
    if len(tokens) == most:
        print(f"The output was cut at {most:,} tokens. For more, raise -max_tokens.", file=sys.stderr)


if __name__ == "__main__":
    main()
