"""The counting behind `make test-ptx`, on a listing small enough to count by eye."""

import importlib
import struct
from pathlib import Path

import pytest

NAME = "void torchfp8::cuda::(anonymous namespace)::copy_kernel<(torchfp8::Dtype)1, true>(float*)"
CODE = (
    "S2R R0, SR_TID.X",
    "@P0 EXIT",
    "@P1 BRA 0x50",  # 0x20: the loop starts here, and may take the narrow load.
    "LDG.E.128.CONSTANT R4, desc[UR4][R2.64]",
    "BRA 0x60",
    "LDG.E.U16 R4, desc[UR4][R2.64]",
    "BRA P2, 0x90",  # 0x60: skips two instructions, or does not.
    "FADD R4, R4, R4",
    "FADD R5, R5, R5",
    "STG.E.128 desc[UR4][R2.64], R4",
    "@!P3 BRA 0x20",
    "EXIT",
    "BRA 0xc0",
)
LISTING = (
    f" Function {NAME}:\n  REG:72 STACK:8 SHARED:35424 LOCAL:0\n\t\tFunction : {NAME}\n"
    + "".join(f"  /*{16 * i:04x}*/  {line} ;  /* 0x00 */\n" for i, line in enumerate(CODE))
)


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("check_ptx")


@pytest.fixture
def kernel(check):
    (kernel,) = check.sass.parse_kernels(LISTING)
    return kernel


def test_counts_only_paths_with_the_wide_accesses(check, kernel):
    bulk = check.Bulk("copy_kernel<*, true>", 256, loads=16, stores=16)
    assert check.paths_of(bulk, kernel) == (9, 11)
    assert check.paths_of(bulk._replace(loops=True), kernel) == (6, 8)
    assert check.paths_of(bulk._replace(loads=32), kernel) is None


def test_names_each_fault(check, kernel, monkeypatch):
    lacking = check.Bulk("copy_kernel<*, true>", 256, loads=16, stores=32, needs=("F2FP",))
    monkeypatch.setattr(check, "BULK", [lacking, check.Bulk("absent_kernel", 256, 16, 16)])
    assert check.faults_in([kernel]) == [
        "copy_kernel<1, true> has 8 bytes of stack",
        "copy_kernel<1, true> lacks F2FP",
        "copy_kernel<1, true> lacks a pass of 16 + 32 bytes in 16-byte accesses",
        "absent_kernel was not found",
    ]


def test_registers_or_shared_memory_limit_the_blocks(check, kernel):
    assert check.blocks_on_h100_sm(kernel, 256) == 3
    assert check.blocks_on_h100_sm(kernel, 64) == 6
    assert check.blocks_on_h100_sm(kernel, 64, dynamic_kib=64) == 2


def test_bounds_the_code_and_the_blocks(check, kernel, monkeypatch):
    bulk = check.Bulk("copy_kernel<*, true>", 256, 16, 16, dynamic_kib=98, most_code_kib=0)
    monkeypatch.setattr(check, "BULK", [bulk])
    assert check.report_kernels({bulk.name: kernel}) == [
        "copy_kernel<1, true> has more than 0 KiB of code",
        "copy_kernel<1, true> has one block on an SM, which idles at its barriers",
    ]


def test_a_job_keeps_to_its_bytes_and_the_budget(check, tracer):
    traces = {"a": tracer.Trace(98, 10), "b": tracer.Trace(100, 10), "c": tracer.Trace(1, 20)}
    assert check.report_jobs([check.Count("kernel", "recipe", 10, traces)]) == [
        "kernel under recipe with b takes more than 9.9 instructions for a byte",
        "kernel under recipe with c moves 20 bytes, and should move 10",
    ]


@pytest.fixture
def tracer(check):
    return importlib.import_module("sass_trace")


def trace(tracer, lines, *arguments):
    sass = importlib.import_module("sass")
    code = sass.parse_code("".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(lines)))
    launch = tracer.Launch(9, 256, struct.pack(f"<{len(arguments)}q", *arguments))
    return tracer.follow(code, launch, block=7, thread_index=3)


def test_arguments_count_the_turns_and_data_takes_the_longer_side(tracer):
    lines = (
        "LDC R0, c[0x0][0x210]",
        "LDG.E.128.CONSTANT R4, desc[UR4][R2.64]",  # 0x10
        "ISETP.NE.AND P0, PT, R4, RZ, PT",
        "@P0 BRA 0x50",
        "FADD R5, R5, R5",
        "VIADD R0, R0, 0xffffffff",  # 0x50
        "ISETP.GT.AND P1, PT, R0, RZ, PT",
        "@P1 BRA 0x10",
        "@!P1 EXIT",
        "STG.E.128 desc[UR4][R2.64], R4",
    )
    assert trace(tracer, lines, 5) == (1 + 5 * 7 + 1, 5 * 16, 9 * 16)
    with pytest.raises(ValueError, match="depend on something unknown"):
        trace(tracer, ("@P0 BRA 0x0", "EXIT"))


# Each leaves in R0 and R1 what it makes of the arguments in R2 and R3, and in R4 and R5.
@pytest.mark.parametrize(
    ("lines", "function"),
    [
        (("IADD3 R0, P0, R2, -R4, RZ", "IADD3.X R1, R3, ~R5, RZ, P0, !PT"), lambda a, b: a - b),
        (("IADD3 R0, P0, R2, R4, RZ", "IMAD.X R1, R3, 0x1, R5, P0"), lambda a, b: a + b),
        (("LEA R0, P0, R2, R4, 0x3", "LEA.HI.X R1, R2, R5, R3, 0x3, P0"), lambda a, b: 8 * a + b),
        (("SHF.R.S64 R0, R2, 0x7, R3", "SHF.R.S32.HI R1, RZ, 0x7, R3"), lambda a, b: a >> 7),
        (("IMAD.WIDE.U32 R0, R2, 0x5, R4",), lambda a, b: a % 2**32 * 5 + b),
        (
            ("LOP3.LUT R0, R2, R4, RZ, 0x3c, !PT", "LOP3.LUT R1, R3, R5, RZ, 0x3c, !PT"),
            lambda a, b: a ^ b,
        ),
        (
            (
                "ISETP.GE.U32.AND P0, PT, R2, R4, PT",
                "ISETP.GE.AND.EX P0, PT, R3, R5, PT, P0",
                "SEL R0, R2, R4, P0",
                "SEL R1, R3, R5, P0",
            ),
            max,
        ),
    ],
)
@pytest.mark.parametrize(("a", "b"), [(5, 0), (-3, 2**32 - 1), (2**33 + 2**31, 2**33 + 1)])
def test_follows_integers_of_64_bits(tracer, lines, function, a, b):
    program = (
        "LDC.64 R2, c[0x0][0x210]",
        "LDC.64 R4, c[0x0][0x218]",
        "ULDC.64 UR4, c[0x0][0x220]",
        *lines,
        "ISETP.EQ.U32.AND P1, PT, R0, UR4, PT",
        "ISETP.EQ.AND.EX P1, PT, R1, UR5, PT, P1",
        "@!P1 STG.E.128 desc[UR6][R8.64], R8",  # If the result is wrong, or unknown.
        "EXIT",
    )
    assert trace(tracer, program, a, b, function(a, b)).moved == 0
    assert trace(tracer, program, a, b, function(a, b) + 1).moved == 16
