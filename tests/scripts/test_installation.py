"""The quick half of installing. scripts/check_install.py does the real builds."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import torchfp8
from torchfp8._native import BUILD
from torchfp8._native.installation import RECORD, find_build, rebuild_command

ROOT = Path(__file__).parents[2]
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")


def fake_build(folder, torch="2.11.0", reason="", nvcc_missing=False):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"_C{EXTENSION_SUFFIXES[0]}").write_text("not a library")
    record = {"torch": torch, "cpu_only_reason": reason, "nvcc_missing": nvcc_missing}
    (folder / RECORD).write_text(json.dumps(record))
    return folder


def fake_distribution(site, name, version):
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return folder


def fake_torch(site, version, cuda="13.0"):
    fake_distribution(site, "torch", version)
    (site / "torch").mkdir()
    (site / "torch/__init__.py").touch()
    facts = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip = '7.0'\n"
    (site / "torch/version.py").write_text(facts)
    return site / "torch"


@pytest.mark.parametrize(
    ("built_for", "message"),
    [("2.11.99", "built for torch 2.11.99, and torch is now"), (BUILD.torch, "does not load")],
)
def test_a_library_that_does_not_fit_gives_the_rebuild_command(tmp_path, built_for, message):
    package = shutil.copytree(
        torchfp8.__path__[0], tmp_path / "torchfp8", ignore=shutil.ignore_patterns("*.so")
    )
    fake_build(package, torch=built_for)
    command = [sys.executable, "-c", "import torchfp8"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr
    assert "pip install --force-reinstall --no-deps --no-cache-dir" in result.stderr


def test_an_unbuilt_checkout_uses_the_installed_build_or_says_how_to_build(tmp_path, monkeypatch):
    checkout = tmp_path / "it's mine"
    checkout.mkdir()
    (checkout / "CMakeLists.txt").touch()
    monkeypatch.setattr(sys, "path", [str(checkout), str(tmp_path / "site")])
    with pytest.raises(ImportError, match="not compiled") as error:
        find_build(checkout / "torchfp8", "2.11.0")
    assert shlex.split(str(error.value).splitlines()[-1])[-1] == str(checkout)
    installed = fake_build(tmp_path / "site/torchfp8")
    assert find_build(checkout / "torchfp8", "2.11.0").folder == installed


def test_only_an_unintended_cpu_only_build_warns(tmp_path, recwarn):
    find_build(fake_build(tmp_path, reason="it was asked for"), "2.11.0")
    assert not recwarn
    with pytest.warns(UserWarning, match="CPU-only build, because no nvcc"):
        find_build(fake_build(tmp_path, reason="no nvcc", nvcc_missing=True), "2.11.0")


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (None, "torchfp8==1.2"),
        ({"url": "file:///a%20b/src", "dir_info": {}}, "/a b/src"),
        ({"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "f0"}}, "git+file:///r@f0"),
        ({"url": "file:///t.whl", "archive_info": {}}, "PATH_TO_TORCHFP8_SOURCE"),
    ],
)
def test_the_rebuild_command_names_what_was_installed(tmp_path, origin, source):
    folder = fake_distribution(tmp_path, "torchfp8", "1.2")
    if origin:
        (folder / "direct_url.json").write_text(json.dumps(origin))
    assert shlex.split(rebuild_command(tmp_path / "torchfp8"))[-1] == source


@pytest.fixture
def target(tmp_path, monkeypatch):
    """An empty environment's interpreter and site-packages, with the backend running in it."""
    venv.create(tmp_path / "env", symlinks=True)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "TORCHFP8_PYTHON"):
        monkeypatch.delenv(name, raising=False)
    python = str(tmp_path / "env/bin/python")
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(os, "getppid", lambda: 1)
    return python, Path(sysconfig.get_path("purelib", "posix_prefix", {"base": tmp_path / "env"}))


def requirements(monkeypatch):
    """What the backend asks for to build a wheel, and what the wheel then requires."""
    monkeypatch.setattr("setuptools.build_meta.get_requires_for_build_wheel", lambda settings: [])
    backend = runpy.run_path(str(ROOT / "build_support/torchfp8_backend.py"))
    return backend["get_requires_for_build_wheel"](), backend["torch_requirement"]()


def test_torch_is_a_build_requirement_only_where_there_is_none(target, monkeypatch, tmp_path):
    assert requirements(monkeypatch) == (["torch>=2.11"], "torch>=2.11")
    fake_torch(target[1], "2.12.1+cu130")
    # This is how pip hides the environment's packages.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(target[1])!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert requirements(monkeypatch) == ([], "torch==2.12.1")


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX", "TORCHFP8_PYTHON"])
def test_a_build_in_a_new_environment_finds_the_users(target, variable, monkeypatch, tmp_path):
    fake_torch(target[1], "2.12.1")
    venv.create(tmp_path / "builder", symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "builder/bin/python"))
    monkeypatch.setenv(variable, target[0] if "PYTHON" in variable else str(tmp_path / "env"))
    assert requirements(monkeypatch) == ([], "torch==2.12.1")


@pytest.mark.parametrize("is_active", [True, False])
def test_a_build_by_uv_finds_the_environment_that_uv_fills(
    target, is_active, monkeypatch, tmp_path
):
    fake_torch(target[1], "2.12.1")
    builder = tmp_path / "builder"
    venv.create(builder, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(builder / "bin/python"))
    monkeypatch.setenv("VIRTUAL_ENV", str(builder))
    (tmp_path / ".venv").symlink_to(builder if is_active else tmp_path / "env")
    variables = {"VIRTUAL_ENV": str(tmp_path / "env")} if is_active else {}
    with subprocess.Popen(
        ["uv", "-c", "echo; read line"],
        executable="/bin/sh",
        env=variables,
        cwd=builder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as uv:
        uv.stdout.readline()
        monkeypatch.setattr(os, "getppid", lambda: uv.pid)
        assert requirements(monkeypatch) == ([], "torch==2.12.1")
        uv.communicate(b"\n")


def test_a_chosen_interpreter_without_torch_is_an_error(target, monkeypatch):
    monkeypatch.setenv("TORCHFP8_PYTHON", target[0])
    with pytest.raises(SystemExit, match="has no torch"):
        requirements(monkeypatch)


@needs_cmake
@pytest.mark.parametrize(
    ("torch", "torch_cuda", "nvcc", "cpu_only", "status", "message"),
    [
        ("2.10.0", "13.0", "13.0", "", 1, "needs torch 2.11 or later, and found 2.10.0"),
        ("2.11.0", "12.8", "13.0", "", 1, "CUDA 12 toolkit"),
        ("2.11.0", "12.8", "12.4", "", 1, "TORCHFP8_CPU_ONLY=1"),
        ("2.11.0", "12.8", "13.0", "1", 0, "because TORCHFP8_CPU_ONLY was set"),
        ("2.11.0a0+abc", None, "13.0", "", 0, "because torch 2.11.0a0+abc is not a CUDA build"),
        ("2.11.0", "13.0", None, "", 0, "because nvcc was neither on PATH nor in CUDA_HOME"),
    ],
)
def test_cmake_explains_what_it_will_not_build(
    tmp_path, torch, torch_cuda, nvcc, cpu_only, status, message
):
    if nvcc:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda tools, release {nvcc}, V1'")
        (tmp_path / "bin/nvcc").chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(probe NONE)\n"
        "set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)\n"
        "set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)\n"
        f'include("{ROOT}/cmake/Torch.cmake")\ninclude("{ROOT}/cmake/Cuda.cmake")\n'
    )
    root = fake_torch(tmp_path / "site", torch, torch_cuda)
    variables = {"CUDA_HOME": str(tmp_path), "CUDA_PATH": "", "TORCHFP8_CPU_ONLY": cpu_only}
    command = ["cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DTORCH_ROOT={root}"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == status
    assert message in " ".join(result.stderr.split())
