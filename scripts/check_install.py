"""Installs HEAD by each route, in a new environment outside the checkout, and trains a layer.

The environments share the packages of the interpreter that runs this, torch among them. With
ccache, only the first route compiles the operators.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
BUILD_TOOLS = ("setuptools>=77", "cmake>=3.25", "ninja", "pybind11>=2.13")
PRINT_SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"
PRINT_TORCH = "import importlib.util as u; print(s.origin if (s := u.find_spec('torch')) else '')"
TRAIN = """
import torch, torchfp8
from torchfp8._native import _C

torch.manual_seed(0)
architectures = _C.build_info().cuda_architectures
device = "cuda" if architectures and torch.cuda.is_available() else "cpu"
layer = torchfp8.convert_to_float8(torch.nn.Linear(32, 16, device=device))
x = torch.randn(64, 32, device=device)
target = x[:, :16]
optimizer = torch.optim.SGD(layer.parameters(), lr=2.0)
losses = []
for _ in range(30):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(layer(x), target)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10, losses
print(f"torch {torch.__version__}, {architectures or 'CPU-only'}, "
      f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
"""


class RouteError(Exception):
    pass


def site_packages(python: str | Path) -> str:
    return subprocess.check_output([python, "-c", PRINT_SITE], text=True).strip()


class Environment:
    """A virtual environment, and a clone of the checkout to install from."""

    def __init__(self, work: Path) -> None:
        self.work, self.source, self.prefix = work, work / "source", work / "venv"
        self.python = self.prefix / "bin/python"
        self.variables = {
            **os.environ,
            "VIRTUAL_ENV": str(self.prefix),
            # pip builds in temporary folders. These three let ccache see them as one.
            "TMPDIR": str(work),
            "CCACHE_BASEDIR": str(work),
            "CCACHE_NOHASHDIR": "1",
        }
        self.variables.pop("PYTHONPATH", None)
        self.run("git", "clone", "--quiet", CHECKOUT, self.source)
        self.run(sys.executable, "-m", "venv", "--without-pip", self.prefix)
        self.share_packages_of(sys.executable)

    def share_packages_of(self, python: str) -> None:
        Path(site_packages(self.python), "shared.pth").write_text(site_packages(python))

    def run(self, *command: str | Path, cwd: Path | None = None, fails: bool = False) -> str:
        result = subprocess.run(
            command,
            cwd=cwd or self.work,
            env=self.variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if result.returncode != int(fails):
            raise RouteError(f"{command} exited with {result.returncode}:\n{result.stdout}")
        return result.stdout.strip()

    def add_tools(self, *requirements: str) -> None:
        self.run(self.python, "-m", "pip", "install", "--ignore-installed", *requirements)

    def install(self, what: str | Path, isolated: bool = True) -> None:
        torch = self.run(self.python, "-c", PRINT_TORCH)
        options = [] if isolated else ["--no-build-isolation"]
        self.run(self.python, "-m", "pip", "install", *options, what, cwd=self.source)
        if torch and torch != self.run(self.python, "-c", PRINT_TORCH):
            raise RouteError(f"the install replaced {torch}")

    def package(self, kind: str, isolated: bool) -> Path:
        self.add_tools("build")
        options = [] if isolated else ["--no-isolation"]
        self.run(self.python, "-m", "build", f"--{kind}", *options, self.source)
        (archive,) = (self.source / "dist").iterdir()
        return archive

    def train(self, cwd: Path | None = None) -> str:
        return self.run(self.python, "-c", TRAIN, cwd=cwd)


def expect(text: str, output: str) -> None:
    if text not in output:
        raise RouteError(f"expected {text!r} in:\n{output}")


def standard(env: Environment, kind: str, isolated: bool) -> str:
    if not isolated:
        env.add_tools(*BUILD_TOOLS)
    sources = {"folder": ".", "git": f"git+{env.source.as_uri()}"}
    env.install(sources.get(kind) or env.package(kind, isolated), isolated)
    # Straight after `pip install .`, a user is still in the checkout, which shadows the package.
    return env.train(cwd=env.source if kind == "folder" and isolated else None)


def editable(env: Environment) -> str:
    env.install(f"--editable={env.source}")
    return env.train()


def without_nvcc(env: Environment) -> str:
    path = [folder for folder in os.get_exec_path() if not shutil.which("nvcc", path=folder)]
    nowhere = str(env.work)
    env.variables.update(PATH=os.pathsep.join(path), CUDA_HOME=nowhere, CUDA_PATH=nowhere)
    env.install(".")
    expect("CPU-only build, because", env.run(env.python, "-m", "torchfp8"))
    return env.train()


def without_torch(env: Environment) -> str:
    Path(site_packages(env.python), "shared.pth").unlink()
    env.run(env.python, "-m", "ensurepip")
    env.install(".")
    return env.train()


def upgrade(env: Environment, other_python: str) -> str:
    env.install(".")
    env.share_packages_of(other_python)
    message = env.run(env.python, "-c", "import torchfp8", fails=True)
    expect("torchfp8 was built for torch", message)
    env.run("sh", "-c", message.splitlines()[-1])
    return env.train()


def main() -> int:
    routes: dict[str, Callable[[Environment], str]] = {
        kind + suffix: partial(standard, kind=kind, isolated=not suffix)
        for kind in ("folder", "git", "sdist", "wheel")
        for suffix in ("", "-no-isolation")
    }
    routes |= {"editable": editable, "no-nvcc": without_nvcc, "no-torch": without_torch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", help=f"by default all: {', '.join(routes)}, upgrade")
    parser.add_argument(
        "--upgrade-to",
        metavar="PYTHON",
        help="an interpreter of the same Python with another torch, for the upgrade route",
    )
    arguments = parser.parse_args()
    if arguments.upgrade_to:
        routes["upgrade"] = partial(upgrade, other_python=arguments.upgrade_to)
    if unknown := set(arguments.routes) - set(routes):
        parser.error(f"no route {sorted(unknown)}. Use {list(routes)}; upgrade needs --upgrade-to.")

    failed = False
    for name in arguments.routes or routes:
        with tempfile.TemporaryDirectory(prefix="torchfp8-install-") as work:
            try:
                outcome = "ok      " + routes[name](Environment(Path(work))).splitlines()[-1]
            except RouteError as error:
                failed, outcome = True, f"FAILED  {error}"
        print(f"{name:20} {outcome}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
