"""Runs clang-tidy once on each C++ file of a build, and on the kernels through the host harness."""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def host_commands(build: Path) -> dict[Path, dict[str, str]]:
    """One compile command for each of our sources. A kernel's is the harness's, never nvcc's."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        is_ours = any(source.is_relative_to(ROOT / folder) for folder in ("csrc", "tests"))
        if is_ours and " -x cu " not in entry["command"]:
            commands.setdefault(source, entry)
    # Operators are compiled in batches, and examples as projects of their own.
    operator = ROOT / "csrc/ops/support/device.cpp"
    for source in (*ROOT.glob("csrc/ops/**/*.cpp"), *ROOT.glob("examples/cpp/*.cpp")):
        like = commands[operator].items()
        commands.setdefault(source, {k: x.replace(str(operator), str(source)) for k, x in like})
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a CMake directory, configured with the tests")
    parser.add_argument("files", type=Path, nargs="*", help="by default, all")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    commands = host_commands(arguments.build)
    sources = [file.resolve() for file in arguments.files] or list(commands)
    # PyPI's clang-tidy has no omp.h, so it borrows the compiler's.
    headers = subprocess.check_output(["c++", "-print-file-name=include"], text=True).strip()
    after_own_headers = f"--extra-arg=-idirafter{headers}"

    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(arguments.jobs) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def passes(source: Path) -> bool:
            command = ["clang-tidy", "--quiet", "-p", database, after_own_headers, source]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != 0:
                print(result.stdout, result.stderr, flush=True)
            return result.returncode == 0

        passed = sum(pool.map(passes, sources))
    print(f"clang-tidy: {passed} of {len(sources)} files pass")
    return int(passed != len(sources))


if __name__ == "__main__":
    sys.exit(main())
