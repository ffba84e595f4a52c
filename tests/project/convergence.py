"""Finds convergence barriers that the compiler has left open, in a kernel's machine code.

BSSY enters a warp's active lanes in one of its 16 barriers, and BSYNC gathers them again and empties it. The compiler
may leave one open on a way out that all lanes take, as to a call that does not return, and then use it anew. If only
some lanes do that, the warp is not gathered, and the GPU stops at its next collective with an illegal instruction.
"""

import re
from collections import defaultdict
from typing import NamedTuple

_LINE = re.compile(r"^\s*(?:(\S+):|/\*(\w+)\*/\s+(@\S+\s+)?(\S+) *(.*?);)", re.MULTILINE)


class Instruction(NamedTuple):
    function: str
    address: str
    is_predicated: bool
    name: str
    operands: str


def _parse(listing):
    code, labels, function = [], {}, None
    for label, address, predicate, name, operands in _LINE.findall(listing):
        if label:
            labels[label], function = len(code), function if label.startswith(".") else label
        else:
            code.append(Instruction(function, address, bool(predicate), name, operands))
    return code, labels


def barriers_left_open(listing, kernel):
    """The BSSY instructions in nvdisasm's `listing` whose barrier is open at a return, or when it is next entered."""
    code, labels = _parse(listing)
    returning = {each.function for each in code if each.name.startswith("RET")}
    (start,) = {index for label, index in labels.items() if label.startswith("_Z") and kernel in label}
    reached, work, found = defaultdict(set), [(start, set())], set()
    while work:
        index, opened = work.pop()  # pairs of a barrier and its BSSY
        if index in reached and opened <= reached[index]:
            continue
        reached[index] |= opened
        here = code[index]
        name, targets = here.name.split(".")[0], re.findall(r"[.$_][\w$.]+(?=[,)\"])", here.operands)
        barrier = re.findall(r"\bB\d+\b", here.operands)
        same = {pair for pair in opened if pair[0] in barrier}
        goes_on = here.is_predicated or name not in ("BRA", "BRX", "CALL", "RET", "EXIT", "BPT")
        if name == "BSSY":
            found |= same
            opened = opened - same | {(barrier[0], here)}
        elif name in ("BSYNC", "BREAK") or here.name.endswith("CLEAR"):
            opened = opened - same
        elif name == "RET":
            found |= {pair for pair in opened if pair[1].function == here.function}
        elif name in ("BRA", "BRX", "CALL"):
            work += [(labels[target], opened) for target in targets]
            is_conditional = name == "BRA" and not here.operands.startswith("`")
            goes_on |= is_conditional or (name == "CALL" and targets[0] in returning)
        if goes_on:
            work.append((index + 1, opened))
    return sorted(instruction for _, instruction in found)
