"""Installs HEAD by each route, in a new environment outside the checkout, and trains a layer.

Each torch is installed once, and a route's environment starts as hard links to it. With ccache,
the operators are compiled once for each torch.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
TORCHES = {"oldest": "torch==2.11.*", "newest": "torch"}
BUILD_TOOLS = ("setuptools>=77", "cmake>=3.25", "ninja", "pybind11>=2.13")
SITE = Path("lib", f"python{sys.version_info.major}.{sys.version_info.minor}", "site-packages")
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


class Environment:
    """A virtual environment that is not activated, and a clone of `commit` to install from."""

    def __init__(self, work: Path, commit: str) -> None:
        self.torches, self.root = work / "torches", work / "route"
        self.source, self.prefix = self.root / "source", self.root / "venv"
        self.python = self.prefix / "bin/python"
        self.variables = {
            **os.environ,
            # pip builds in temporary folders. These three let ccache see them as one.
            "TMPDIR": str(self.root),
            "CCACHE_BASEDIR": str(self.root),
            "CCACHE_NOHASHDIR": "1",
        }
        for name in ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "TORCHFP8_PYTHON"):
            self.variables.pop(name, None)
        self.run("git", "clone", "--quiet", "--no-checkout", CHECKOUT, self.source)
        self.run("git", "checkout", "--quiet", "-B", "tested", commit, cwd=self.source)
        self.run(sys.executable, "-m", "venv", "--without-pip", self.prefix)

    def run(self, *command: str | Path, cwd: Path | None = None, fails: bool = False) -> str:
        result = subprocess.run(
            command,
            cwd=cwd or self.root,
            env=self.variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if result.returncode != int(fails):
            line = shlex.join(map(str, command)).splitlines()[0]
            raise RouteError(f"{line} exited with {result.returncode}:\n{result.stdout}")
        return result.stdout.strip()

    def pip_install(self, *arguments: str | Path) -> None:
        self.run(self.python, "-m", "pip", "install", "--no-compile", *arguments, cwd=self.source)

    def start_with(self, torch: str) -> None:
        """Makes this an environment with the newest pip, that torch, and nothing else."""
        kept, site = self.torches / torch, self.prefix / SITE
        if kept.exists():
            self.run("cp", "--archive", "--link", f"{kept}/.", site)
            return
        self.run(self.python, "-m", "ensurepip")
        self.pip_install("--upgrade", "pip", TORCHES[torch])
        self.run(self.python, "-c", "import torch")  # Its bytecode is worth keeping too.
        self.run("cp", "--archive", "--link", site, self.root / torch)
        self.torches.mkdir(exist_ok=True)
        (self.root / torch).rename(kept)

    def install(self, *arguments: str | Path, installer: str = "pip") -> None:
        record = self.prefix / SITE / "torch/version.py"
        before = record.stat().st_ino
        self.run(self.python, "-m", *installer.split(), "install", *arguments, cwd=self.source)
        if record.stat().st_ino != before:
            raise RouteError("the install replaced the user's torch")

    def package(self, kind: str, isolated: bool) -> Path:
        self.pip_install("build")
        options = [] if isolated else ["--no-isolation"]
        self.run(self.python, "-m", "build", f"--{kind}", *options, self.source)
        (archive,) = (self.source / "dist").iterdir()
        return archive

    def train(self, cwd: Path | None = None) -> str:
        return self.run(self.python, "-c", TRAIN, cwd=cwd).splitlines()[-1]


def expect(text: str, output: str) -> None:
    if text not in output:
        raise RouteError(f"expected {text!r} in:\n{output}")


def standard(env: Environment, kind: str, isolated: bool, torch: str = "oldest") -> str:
    env.start_with(torch)
    if not isolated:
        env.pip_install(*BUILD_TOOLS)
    sources = {"folder": ".", "git": f"git+{env.source.as_uri()}"}
    options = [] if isolated else ["--no-build-isolation"]
    env.install(*options, sources.get(kind) or env.package(kind, isolated))
    for name in ("py.typed", "_C.pyi", "cmake/torchfp8Config.cmake"):
        if not (env.prefix / SITE / "torchfp8" / name).exists():
            raise RouteError(f"the package lacks {name}")
    # Straight after `pip install .`, a user is still in the checkout, which shadows the package.
    return env.train(cwd=env.source if kind == "folder" and isolated else None)


def editable(env: Environment) -> str:
    env.start_with("oldest")
    env.install("--editable", ".")
    return env.train()


def with_uv(env: Environment) -> str:
    env.start_with("oldest")
    env.pip_install("uv")
    env.variables["VIRTUAL_ENV"] = str(env.prefix)
    env.install("--no-cache", ".", installer="uv pip")
    return env.train()


def without_nvcc(env: Environment) -> str:
    env.start_with("oldest")
    path = [folder for folder in os.get_exec_path() if not shutil.which("nvcc", path=folder)]
    nowhere = str(env.root)
    env.variables.update(PATH=os.pathsep.join(path), CUDA_HOME=nowhere, CUDA_PATH=nowhere)
    env.install(".")
    expect("CPU-only build, because nvcc", env.run(env.python, "-m", "torchfp8"))
    return env.train()


def upgrade(env: Environment) -> str:
    env.start_with("oldest")
    env.install(".")
    env.pip_install("--upgrade", "torch")
    message = env.run(env.python, "-c", "import torchfp8", fails=True)
    expect("torchfp8 was built for torch", message)
    env.run("sh", "-c", message.splitlines()[-1])
    return env.train()


def without_torch(env: Environment) -> str:
    env.run(env.python, "-m", "ensurepip")
    env.pip_install(".")
    return env.train()


ROUTES: dict[str, Callable[[Environment], str]] = {
    **{
        kind + suffix: partial(standard, kind=kind, isolated=not suffix)
        for kind in ("folder", "git", "sdist", "wheel")
        for suffix in ("", "-no-isolation")
    },
    "editable": editable,
    "uv": with_uv,
    "no-nvcc": without_nvcc,
    "newest-torch": partial(standard, kind="sdist", isolated=True, torch="newest"),
    "upgrade": upgrade,
    "no-torch": without_torch,
}


def passes(name: str, work: Path, commit: str) -> bool:
    (work / "route").mkdir(parents=True)
    try:
        passed, finding = True, ROUTES[name](Environment(work, commit))
    except RouteError as error:
        passed, finding = False, str(error)
    finally:
        shutil.rmtree(work / "route")
    print(f"{name:21}{'ok' if passed else 'FAILED':8}{finding}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", help=f"by default all: {', '.join(ROUTES)}")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the torches here for the next run")
    arguments = parser.parse_args()
    if unknown := set(arguments.routes) - set(ROUTES):
        parser.error(f"no route {sorted(unknown)}. Use {list(ROUTES)}.")

    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True).strip()
    with nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as work:
        results = [
            passes(name, Path(work).resolve(), commit) for name in arguments.routes or ROUTES
        ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
