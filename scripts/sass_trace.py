"""Follows one thread through a kernel's sm_90 SASS, given the kernel's arguments.

It evaluates the integer instructions, which choose the branches and count the loops' turns. What
comes from memory or from any other instruction is unknown, and a branch on that goes both ways.
"""

import math
import operator
import re
import struct
from dataclasses import dataclass, replace
from functools import cache
from itertools import product, takewhile
from typing import NamedTuple

from sass import INSTRUCTION_BYTES, Instruction

WORD = 0xFFFFFFFF
FIRST_ARGUMENT = 0x210  # In constant bank 0, where the block's and the grid's sizes come first.
MOST_STEPS = 200_000
REGISTER = re.compile(r"(U?R)(\d+|Z)")
PREDICATE = re.compile(r"!?U?P[\dT]")
CONSTANT = re.compile(r"c\[0x0\]\[(?:(U?R\w+)\+?)?(-?0x\w+)?\]")
# load_global's and store_global's accesses of 8 bytes or more. Scales and amaxes take neither.
BULK_ACCESS = re.compile(r"LDG\.E\.(64|128)\.CONSTANT|STG\.E\.(128)")
COMPARISONS = {n.upper(): getattr(operator, n) for n in ("lt", "le", "gt", "ge", "eq", "ne")}
JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


class Launch(NamedTuple):
    blocks: int
    threads: int
    arguments: bytes


class Trace(NamedTuple):
    instructions: int
    moved: int  # Bytes of bulk data.
    code_bytes: int = 0  # Of the instructions that it can reach.


class UnknownValueError(Exception):
    pass


def signed(word: int) -> int:
    return word - ((word >> 31) << 32)


def to_word(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def to_float(word: int) -> float:
    return struct.unpack("<f", word.to_bytes(4, "little"))[0]


def look_up(table: int, a: int, b: int, c: int) -> int:
    """Any function of three words, bit by bit."""
    rows = (row for row in range(8) if table >> row & 1)
    return WORD & sum(
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows
    )


def following(register: str, distance: int) -> str:
    match = REGISTER.fullmatch(register)
    return f"{match[1]}{int(match[2]) + distance}" if match and match[2] != "Z" else register


class Decoded(NamedTuple):
    name: str  # A uniform instruction has that of its plain twin.
    flags: list[str]
    destinations: list[list[str]]  # Each with the registers that it spans.
    sources: list[str]
    predicates: list[str]  # Among the sources.


@cache
def decode(instruction: Instruction) -> Decoded:
    name, *flags = instruction.opcode.removeprefix("U").split(".")
    operands = instruction.operands.replace(".reuse", "").split(", ")
    if name == "R2P":
        bits = [[f"P{i}"] for i in range(7) if int(operands[2], 16) >> i & 1]
        return Decoded(name, flags, bits, operands[1:], [])
    if PREDICATE.fullmatch(operands[0]):  # A second predicate or a register follows.
        count = 1 if name == "FCHK" else 2
    elif REGISTER.fullmatch(operands[0]):  # Its carries follow.
        count = 1 + len(list(takewhile(PREDICATE.fullmatch, operands[1:-1])))
    else:
        count = 0
    words = 4 if "128" in flags else 2 if {"64", "WIDE"} & {*flags} or name == "CS2R" else 1
    destinations = [
        [following(each, part) for part in range(words if REGISTER.fullmatch(each) else 1)]
        for each in operands[:count]
    ]
    if name == "LOP3" and count == 1:
        destinations.insert(0, ["PT"])
    predicates = [each.lstrip("!") for each in operands[count:] if PREDICATE.fullmatch(each)]
    return Decoded(name, flags, destinations, operands[count:], predicates)


@dataclass
class Thread:
    known: dict[str, int]  # Registers, predicates and special registers. The others are absent.
    constants: bytes
    trace: Trace

    def word(self, operand: str) -> int:
        """A negated one is its complement plus 1, so that a sum has the hardware's carry."""
        if operand[0] == "!":
            return 1 - self.word(operand[1:])
        if operand.lstrip("-").startswith("0x"):
            return int(operand, 16) & WORD
        if operand[0] in "-~":
            return (self.word(operand[1:]) ^ WORD) + (operand[0] == "-")
        if operand.startswith("c["):
            return self.constant(operand, 4)
        if operand in ("RZ", "URZ", "SRZ", "PT", "UPT"):
            return int(operand.endswith("T"))
        if operand not in self.known:
            raise UnknownValueError
        return self.known[operand]

    def pair(self, operand: str) -> int:
        return self.word(operand) | self.word(following(operand, 1)) << 32

    def constant(self, operand: str, size: int) -> int:
        match = CONSTANT.fullmatch(operand)
        if match is None:
            raise UnknownValueError
        offset = (self.word(match[1] or "RZ") + int(match[2] or "0", 16)) & WORD
        return int.from_bytes(self.constants[offset : offset + size], "little")

    def holds(self, predicate: str) -> bool | None:
        try:
            return bool(self.word(predicate))
        except UnknownValueError:
            return None

    def merged(self, other: "Thread") -> "Thread":
        known = dict(self.known.items() & other.known.items())
        return replace(self, known=known, trace=max(self.trace, other.trace))


def evaluate(thread: Thread, decoded: Decoded) -> list[int]:
    """The results of an instruction, in the order of its destinations."""
    name, flags, _, sources, predicates = decoded
    word = thread.word
    numbers, carries = sources, []
    if "X" in flags:
        numbers, carries = sources[: -len(predicates)], sources[-len(predicates) :]

    def number(operand: str) -> int:
        return word(operand) if "U32" in flags else signed(word(operand))

    match name, *sources:
        case "MOV" | "S2R" | "S2UR" | "R2UR" | "CS2R", a:
            return [word(a)]
        case "REDUX", a if flags == ["MAX"]:  # Of what is known, only to tell that lanes agree.
            return [word(a)]
        case "LDC", a:
            return [thread.constant(a, {"U8": 1, "U16": 2, "64": 8}.get("".join(flags), 4))]
        case "IADD3" | "VIADD", *_:
            total = sum(map(word, numbers + carries))
            return [total, total >> 32 >= 1, total >> 32 >= 2]
        case "IMAD", a, b, c, *_ if "WIDE" in flags or "HI" in flags:
            total = number(a) * number(b) + thread.pair(c) + sum(map(word, carries))
            return [total >> 32 if "HI" in flags else total, total >> 64 & 1]
        case "IMAD", a, b, c, *_:
            return [word(a) * word(b) + word(c) + sum(map(word, carries))]
        case "LEA", a, b, *_:
            low = word(a) & WORD
            if "HI" in flags:
                wide = signed(low) if "SX32" in flags else word(numbers[2]) << 32 | low
                shifted = wide << word(numbers[-1]) >> 32
            else:
                shifted = low << word(numbers[-1])
            total = (shifted & WORD) + word(b) + sum(map(word, carries))
            return [total, total >> 32 & 1]
        case "SHF", low, distance, high:
            top = signed(word(high)) if flags[1][0] == "S" else word(high)
            wide, bits = top << 32 | word(low), min(word(distance), int(flags[1][1:]))
            shifted = wide << bits if flags[0] == "L" else wide >> bits
            return [shifted >> 32 if "HI" in flags else shifted]
        case "LOP3", a, b, c, table, _:
            result = look_up(word(table), word(a), word(b), word(c))
            return [result != 0, result]
        case "PLOP3", a, b, c, table, _:
            return [look_up(word(table), word(a), word(b), word(c)) & 1]
        case "ISETP", a, b, other, *lower:
            if lower and word(a) == word(b):  # The high words tie, and the low ones have decided.
                result = word(lower[0])
            else:
                result = COMPARISONS[flags[0]](number(a), number(b))
            join = next(JOINS[flag] for flag in flags if flag in JOINS)
            return [join(int(result), word(other)), join(1 - result, word(other))]
        case "SEL", a, b, condition:
            return [word(a if word(condition) else b)]
        case "VIMNMX", a, b, is_minimum if flags in ([], ["U32"]):
            return [(min if word(is_minimum) else max)(number(a), number(b))]
        case "IABS", a:
            return [abs(number(a))]
        case "PRMT", a, "0x7610", b if b not in thread.known:  # A move of 16 bits, as of a bool.
            return [word(a) & 0xFFFF]
        case "PRMT", a, selector, b if not flags:
            data = struct.pack("<II", word(a), word(b))
            digits = (word(selector) >> shift & 15 for shift in (0, 4, 8, 12))
            picked = (255 * (data[d & 7] >> 7) if d & 8 else data[d] for d in digits)
            return [int.from_bytes(bytes(picked), "little")]
        case "P2R", "PR", a, mask if not flags:  # Predicates wait in a register's bits.
            bits = sum(word(f"P{i}") << i for i in range(7) if word(mask) >> i & 1)
            return [word(a) & ~word(mask) | bits]
        case "R2P", a, mask if "." not in a:
            return [word(a) >> i & 1 for i in range(7) if word(mask) >> i & 1]
        # An integer division starts from the divisor's reciprocal, which it then corrects.
        case "I2F", a if "RP" in flags:
            return [to_word(number(a))]
        case "MUFU", a if flags == ["RCP"] and to_float(word(a)) >= 1:
            return [to_word(1 / to_float(word(a)))]
        case "F2I", a if "U32" in flags and math.isfinite(to_float(word(a))):
            return [int(to_float(word(a)))]
    raise UnknownValueError


def results_of(thread: Thread, decoded: Decoded) -> list[int]:
    """Those that are known. The first is, if no unknown predicate would change it."""
    unknown = [each for each in decoded.predicates if thread.holds(each) is None]
    try:
        if not unknown:
            return evaluate(thread, decoded)
        firsts = {
            evaluate(replace(thread, known=thread.known | dict(guess)), decoded)[0]
            for guess in product(*([(each, 0), (each, 1)] for each in unknown))
        }
        return list(firsts) if len(firsts) == 1 else []
    except UnknownValueError:
        return []


def execute(thread: Thread, decoded: Decoded, surely_runs: bool) -> None:
    results = results_of(thread, decoded)
    for index, registers in enumerate(decoded.destinations):
        for part, register in enumerate(registers):
            value = results[index] >> 32 * part & WORD if index < len(results) else None
            if value is not None and (surely_runs or thread.known.get(register) == value):
                thread.known[register] = value
            else:
                thread.known.pop(register, None)


def follow(code: list[Instruction], launch: Launch, block: int, thread_index: int) -> Trace:
    """The thread's longest path. A call counts as one instruction, and the warp never diverges."""
    sizes = struct.pack("<6I", launch.threads, 1, 1, launch.blocks, 1, 1)
    constants = sizes.ljust(FIRST_ARGUMENT, b"\0") + launch.arguments
    known = {"SR_TID.X": thread_index, "SR_LANEID": thread_index % 32, "SR_CTAID.X": block}
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    end = len(code)
    reached = set()
    waiting = {0: Thread(known, constants, Trace(0, 0))}

    def go(index: int, thread: Thread) -> None:
        waiting[index] = thread.merged(waiting[index]) if index in waiting else thread

    for _ in range(MOST_STEPS):
        index = min(waiting)  # So the two sides of a branch meet again.
        thread = waiting.pop(index)
        if index == end:
            return thread.trace._replace(code_bytes=len(reached) * INSTRUCTION_BYTES)
        reached.add(index)
        instruction = code[index]
        name = instruction.opcode.split(".")[0]
        runs = thread.holds(instruction.guard or "PT")
        access = BULK_ACCESS.fullmatch(instruction.opcode) if runs is not False else None
        moved = int(access[1] or access[2]) // 8 if access else 0
        thread.trace = Trace(thread.trace.instructions + 1, thread.trace.moved + moved)
        if name == "BRX":
            raise ValueError(f"the branch at {instruction.address:#x} goes through a table")
        if name in ("BRA", "EXIT"):
            condition = instruction.operands.rpartition(",")[0]
            if instruction.opcode == "BRA.DIV":
                runs = False
            elif condition and runs is not False:
                runs = runs if (also := thread.holds(condition)) else also
            if runs is not False:
                target = end if instruction.target is None else index_of[instruction.target]
                go(target, replace(thread, known=dict(thread.known)))
            if runs:
                continue
        elif runs is not False:
            execute(thread, decode(instruction), surely_runs=bool(runs))
        go(index + 1, thread)
    raise ValueError("a loop's turns depend on something unknown")
