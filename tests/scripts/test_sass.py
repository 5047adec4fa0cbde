"""The counting behind `make test-ptx`, on a listing small enough to count by eye."""

import importlib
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
