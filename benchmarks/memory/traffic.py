"""The bytes that a compiled program moves through a device's memory, read from its HLO text."""

import math
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    size: int  # of its result, in bytes
    kind: str
    operands: list[str]
    text: str


def bytes_moved(program: str) -> int:
    """Each launch writes its results, and reads its operands once, or the slices that it takes."""
    computations = parsed(program)

    def called(step: Instruction, role: str) -> dict[str, Instruction]:
        return computations[re.search(rf"{role}=%([^\s,]+)", step.text)[1]]

    def bytes_read(body: dict[str, Instruction], name: str) -> float:
        users = {user: step for user, step in body.items() if name in step.operands}
        return max(
            (
                bytes_read(body, user)
                if step.kind == "bitcast"
                else (step.size if step.kind in ("slice", "dynamic-slice", "gather") else math.inf)
                for user, step in users.items()
            ),
            default=math.inf,
        )

    def of_step(step: Instruction, body: dict[str, Instruction]) -> int:
        if step.kind == "while":
            trips = re.search(r'known_trip_count":{"n":"(\d+)', step.text)
            return int(trips[1] if trips else 1) * of_body(called(step, "body"))
        if step.kind == "call":
            return of_body(called(step, "to_apply"))
        if step.kind not in ("fusion", "custom-call", "copy"):
            return 0
        reads = [body[name].size for name in step.operands]
        for name, inner in (
            fused := called(step, "calls") if step.kind == "fusion" else {}
        ).items():
            if inner.kind == "parameter":
                place = int(inner.text.partition(")")[0])
                reads[place] = min(reads[place], bytes_read(fused, name))
        return step.size + sum(reads)

    def of_body(body: dict[str, Instruction]) -> int:
        return sum(of_step(step, body) for step in body.values())

    return of_body(computations["ENTRY"])


def parsed(program: str) -> dict[str, dict[str, Instruction]]:
    computations: dict[str, dict[str, Instruction]] = {}
    for line in program.splitlines():
        if line.startswith(("%", "ENTRY")):
            body = computations[line.split()[0].lstrip("%")] = {}
        elif match := re.match(r" +(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*)", line):
            name, shapes, kind, text = match.groups()
            size = sum(
                int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", lengths)))
                for bits, lengths in re.findall(r"[a-z](\d*)\[(.*?)\]", shapes)
            )
            operands = re.findall(r"%([^\s,]+)", text.partition(")")[0])
            body[name] = Instruction(size, kind, operands, text)
    return computations
