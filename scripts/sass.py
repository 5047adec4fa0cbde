"""Compiles CUDA files to SASS, the GPU's machine code, and follows the paths through it."""

import re
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?U?P\w+)\s+)?([A-Z][\w.]*)\s*([^;]*?)\s*;")
INSTRUCTION_BYTES = 16
WIDE_ACCESS = re.compile(r"(LDG|STG)\S*\.(128|256)\b")


class Instruction(NamedTuple):
    address: int
    guard: str  # The predicate that it runs under, as in `!P0`, or empty.
    opcode: str
    operands: str

    @property
    def target(self) -> int | None:
        """The address that a branch goes to."""
        name = self.opcode.split(".")[0]
        if name == "CALL" and self.guard and self.operands == hex(self.address + 0x20):
            return self.address + 0x20  # Before sm_90, a long loop ends by a call over its branch.
        return int(self.operands.split()[-1], 16) if name == "BRA" else None

    @property
    def falls_through(self) -> bool:
        # A branch with a further operand has its condition there.
        is_conditional = bool(self.guard) or "," in self.operands
        return is_conditional or self.opcode.split(".")[0] not in ("BRA", "EXIT", "RET")

    def wide_bytes(self, kind: str) -> int:
        """What it moves, if it is an access of this kind, LDG or STG, and of 16 bytes or more."""
        access = WIDE_ACCESS.match(self.opcode)
        return int(access[2]) // 8 if access and access[1] == kind else 0


@dataclass(frozen=True)
class Kernel:
    name: str  # With its template arguments, as in `quantize_kernel<1, false>`.
    registers: int
    shared_bytes: int
    stack_bytes: int  # Spills, and arrays that are indexed at run time.
    code: list[Instruction]


class Paths(NamedTuple):
    shortest: int  # In instructions.
    longest: int


def find_tool(name: str) -> str:
    """NVIDIA's packages on PyPI put their programs outside of PATH."""
    installed = sorted(Path(sysconfig.get_path("purelib")).glob(f"nvidia/cu*/bin/{name}"))
    tool = str(installed[-1]) if installed else shutil.which(name)
    if tool is None:
        raise SystemExit(f"{name} was not found. Install nvidia-cuda-{name} with pip.")
    return tool


def compile_kernels(source: Path, include: Path, architecture: int) -> list[Kernel]:
    # cuobjdump runs nvdisasm, which it looks for on PATH.
    environment = {"PATH": str(Path(find_tool("nvdisasm")).parent)}
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        flags = ["-std=c++20", "-O3", "-DNDEBUG", f"-I{include}", f"-arch=sm_{architecture}"]
        subprocess.run(["nvcc", *flags, "-cubin", source, "-o", cubin], check=True)
        dump = [find_tool("cuobjdump"), "-res-usage", "-sass", str(cubin)]
        listing = subprocess.check_output(dump, env=environment, text=True)
    return parse_kernels(subprocess.check_output("c++filt", input=listing, text=True))


def parse_kernels(listing: str) -> list[Kernel]:
    """`listing` is cuobjdump's resource usage and SASS, demangled."""
    pattern = r"Function (.+):\n\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    usage = {name: [int(n) for n in numbers] for name, *numbers in re.findall(pattern, listing)}
    kernels = []
    for section in listing.split("Function : ")[1:]:
        signature, _, text = section.partition("\n")
        registers, stack, shared = usage[signature]
        bare = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", signature)
        name = re.sub(r"(?<=[< ])\(\w+\)", "", bare).partition("(")[0]  # Drops enums' casts.
        kernels.append(Kernel(name, registers, shared, stack, parse_code(text)))
    return kernels


def parse_code(text: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), guard, opcode, operands)
        for address, guard, opcode, operands in INSTRUCTION.findall(text)
    ]


def loops(code: list[Instruction]) -> list[list[Instruction]]:
    """The code from each backward branch's target to that branch."""
    return [
        [each for each in code if branch.target <= each.address <= branch.address]
        for branch in code
        if branch.target is not None and branch.target < branch.address
    ]


def paths_moving(code: list[Instruction], loads: int, stores: int) -> Paths | None:
    """The paths through `code` whose wide accesses load and store at least these bytes.

    They end at an exit or at the last instruction. No backward branch is taken, so an inner loop
    counts once. A call counts as one instruction.
    """
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    # For each instruction, the paths that arrive there, by the bytes that they have moved.
    arriving: list[dict[tuple[int, int], Paths]] = [{} for _ in range(len(code) + 1)]
    arriving[0][0, 0] = Paths(0, 0)
    for index, instruction in enumerate(code):
        ends = instruction.opcode == "EXIT" or instruction is code[-1]
        successors = [len(code)] if ends else []
        if instruction.falls_through:
            successors.append(index + 1)
        if instruction.target in index_of and instruction.target > instruction.address:
            successors.append(index_of[instruction.target])
        for (loaded, stored), (shortest, longest) in arriving[index].items():
            moved = (
                min(loaded + instruction.wide_bytes("LDG"), loads),
                min(stored + instruction.wide_bytes("STG"), stores),
            )
            for successor in successors:
                known = arriving[successor].get(moved, Paths(shortest + 1, 0))
                arriving[successor][moved] = Paths(
                    min(known.shortest, shortest + 1), max(known.longest, longest + 1)
                )
    return arriving[-1].get((loads, stores))
