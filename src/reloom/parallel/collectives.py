"""What the devices exchange in one run of a compiled program, read from its HLO text."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|\w+_computations?)=(\{[^}]*\}|%?[\w.\-]+)")
_NAME = re.compile(r"%([\w.\-]+)")


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    shape: str  # Of its result on one device.
    size: int  # The bytes on one device of its operands or its results, whichever are larger.
    trips: int  # How often it runs. A loop whose length the program does not show counts once.
    in_loop: bool


@dataclasses.dataclass(frozen=True)
class _Instruction:
    shape: str
    opcode: str
    operands: str
    attributes: str


_Computation = dict[str, _Instruction]


def collectives(hlo: str) -> list[Collective]:
    """`hlo` is `compiled.as_text()`. Of a conditional, the branch that moves most is counted."""
    computations, entry = _parse(hlo)

    def within(name: str, trips: int, in_loop: bool) -> Iterator[Collective]:
        computation, chains = computations[name], set()
        for instruction in computation.values():
            kind = instruction.opcode.removesuffix("-start")
            if kind in KINDS:
                yield _collective(kind, instruction, computation, trips, in_loop)
                continue
            called = [name for names in _CALLED.findall(instruction.attributes) for name in _NAME.findall(names)]
            if not called or instruction.opcode.endswith(("-update", "-done")):
                continue
            # A TPU overlaps a collective with other work by repeating it in a chain of fusions.
            if kind == "fusion" and (chain := _chain(computations[called[0]])):
                if chain in chains:
                    continue
                chains.add(chain)
            count = _trip_count(instruction, computations) if kind == "while" else 1
            branches = [list(within(callee, trips * count, in_loop or kind == "while")) for callee in called]
            yield from max(branches, key=lambda found: sum(bytes_by_kind(found).values()))

    return list(within(entry, 1, False))


def bytes_by_kind(found: Iterable[Collective]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for collective in found:
        totals[collective.kind] = totals.get(collective.kind, 0) + collective.size * collective.trips
    return {kind: totals[kind] for kind in KINDS if kind in totals}


def _parse(hlo: str) -> tuple[dict[str, _Computation], str]:
    computations: dict[str, _Computation] = {}
    current: _Computation = {}
    entry = ""
    for line in hlo.splitlines():
        if found := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = found.groups()
            current[name] = _Instruction(shape, opcode, operands, attributes or "")
        elif found := _HEADER.match(line):
            current = computations[found[2]] = {}
            entry = found[2] if found[1] else entry
    return computations, entry


def _collective(
    kind: str, instruction: _Instruction, computation: _Computation, trips: int, looped: bool
) -> Collective:
    shape = instruction.shape
    if instruction.opcode.endswith("-start"):  # Its own result also holds its operands.
        name = next(name for name, other in computation.items() if other is instruction)
        ends = (x for x in computation.values() if x.opcode == f"{kind}-done" and name in _NAME.findall(x.operands))
        shape = next(ends, instruction).shape
    operands = sum(_bytes(computation[name].shape) for name in _NAME.findall(instruction.operands))
    arrays = ", ".join(found[0] for found in _ARRAY.finditer(shape))
    return Collective(kind, arrays, max(operands, _bytes(shape)), trips, looped)


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return (
        sum(int(bits or 8) * math.prod(int(size) for size in sizes.split(",") if size) for bits, sizes in arrays) // 8
    )


def _chain(computation: _Computation) -> str | None:
    marks = (re.search(r'chain_id="(\d+)"', x.attributes) for x in computation.values() if x.opcode in KINDS)
    return next((mark[1] for mark in marks if mark), None)


def _trip_count(loop: _Instruction, computations: dict[str, _Computation]) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(known[1])
    # A scan counts up from 0, so its condition compares the counter with its length.
    condition = computations[re.findall(r"condition=%([\w.\-]+)", loop.attributes)[0]]
    limits = [x.operands for x in condition.values() if x.opcode == "constant" and x.operands.isdecimal()]
    return int(limits[0]) if len(limits) == 1 else 1
