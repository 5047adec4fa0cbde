import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from torchfp8._native import BUILD

EXAMPLE = Path(__file__).parents[2] / "examples/cpp"

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")


def configure(build, package):
    settings = [f"-Dtorchfp8_DIR={package / 'cmake'}", f"-DPython_EXECUTABLE={sys.executable}"]
    command = ["cmake", "-S", EXAMPLE, "-B", build, *settings]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True)


def test_a_program_without_python_trains_a_layer(tmp_path, device):
    configured = configure(tmp_path, BUILD.folder)
    assert configured.returncode == 0, configured.stderr
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    program = tmp_path / "train_layer"

    for recipe in ("tensorwise", "mxfp8"):
        output = subprocess.check_output([program, recipe, device], text=True)
        losses = [float(line.split()[-1]) for line in output.splitlines()]
        # Without FP8's rounding, the loss would fall much further.
        assert losses[0] * 1e-4 < losses[-1] < losses[0] * 1e-2
    assert "libpython" not in subprocess.check_output(["ldd", program], text=True)

    refused = subprocess.run([program, "sideways"], capture_output=True, text=True)
    assert refused.returncode == 1
    assert "sideways" in refused.stderr


def test_cmake_refuses_another_torch(tmp_path):
    shutil.copytree(BUILD.folder / "cmake", tmp_path / "package/cmake")
    (tmp_path / "package/_build.json").write_text(json.dumps({"torch": "2.11.99"}))
    result = configure(tmp_path / "build", tmp_path / "package")
    assert result.returncode == 1
    assert "built for torch 2.11.99" in result.stderr
