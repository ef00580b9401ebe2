"""What a compiled GPU program does, counted from the text of its optimised HLO."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*)?$", re.MULTILINE)
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": -1}


class Counts(NamedTuple):
    """A loop of unknown length counts one turn, and a choice its dearest branch.

    Attributes:
        waits: by the host, with XLA's defaults: at each turn of a loop of unknown length, and at
            a choice that holds a loop.
        bytes: read and written by the launches, as if there were no cache.
    """

    launches: int = 0
    waits: int = 0
    bytes: int = 0


class _Instruction(NamedTuple):
    name: str
    size: int
    operation: str
    operands: list[str]
    attributes: str

    def called(self, role: str) -> list[str]:
        lists = re.findall(rf"{role}s?=(\{{.*?\}}|%[^\s,]+)", self.attributes)
        return _names(" ".join(lists))


def count(text: str) -> Counts:
    return _Module(text).count(re.findall(r"^ENTRY %(\S+)", text, re.MULTILINE)[0])


class _Module:
    def __init__(self, text: str) -> None:
        self._computations = {
            name: [
                _Instruction(own, _size(shape), operation, _names(operands), attributes)
                for own, shape, operation, operands, attributes in _INSTRUCTION.findall(body)
            ]
            for name, body in _COMPUTATION.findall(text)
        }
        self._by_name = {each.name: each for body in self._computations.values() for each in body}

    def count(self, computation: str) -> Counts:
        return _total([self._count_one(each) for each in self._computations[computation]])

    def _count_one(self, instruction: _Instruction) -> Counts:
        if instruction.operation in _FREE or instruction.operation.endswith("-done"):
            return Counts()
        if instruction.operation == "call":
            return self.count(*instruction.called("to_apply"))
        if instruction.operation == "while":
            turn = self.count(*instruction.called("body"))
            if known := re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes):
                return _total([turn] * int(known[1]))
            return _total([turn, self.count(*instruction.called("condition")), Counts(waits=1)])
        if instruction.operation == "conditional":
            branches = instruction.called("_computation")
            waits = Counts(waits=int(any(map(self._has_loop, branches))))
            return _total([max(map(self.count, branches)), waits])
        if instruction.operation == "fusion":
            body = self._computations[instruction.called("call")[0]]
            reads = (self._read(each, body) for each in body if each.operation == "parameter")
            return Counts(1, 0, sum(reads) + self._written(body[-1]))
        operands = (self._by_name[name].size for name in instruction.operands)
        return Counts(1, 0, instruction.size + sum(operands))

    def _has_loop(self, computation: str) -> bool:
        return any(
            each.operation == "while" or any(map(self._has_loop, each.called("_computation")))
            for each in self._computations[computation]
        )

    def _read(self, array: _Instruction, body: list[_Instruction]) -> int:
        def by(user: _Instruction) -> int:
            if user.operands[0] != array.name or (user is body[-1] and user.operation == "bitcast"):
                return array.size
            if user.operation == "bitcast":
                return self._read(user, body)
            if user.operation in _IN_PLACE:
                return 0
            return user.size if user.operation in _PARTIAL_READS else array.size

        return min(array.size, sum(by(user) for user in body if array.name in user.operands))

    def _written(self, root: _Instruction) -> int:
        operands = [self._by_name[name] for name in root.operands]
        if root.operation in ("tuple", "bitcast"):
            return sum(map(self._written, operands))
        return (operands[_IN_PLACE[root.operation]] if root.operation in _IN_PLACE else root).size


def _total(parts: list[Counts]) -> Counts:
    return Counts(*map(sum, zip(*parts, strict=True)))


def _names(text: str) -> list[str]:
    return re.findall(r"%([^\s,}]+)", text)


def _size(shape: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, lengths.split(","))))
        for bits, lengths in _ARRAY.findall(shape)
    )
