"""What the GPU commands share: their options, and running stages against a deadline."""

import argparse
import math
import os
import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MINUTES = 9.5  # So that a command has ended, with its table, within ten.
GRACE_SECONDS = 8  # For an interrupted program to report what it has so far.
TIMED_OUT = (124, 137)  # The statuses of coreutils' timeout.
POLL_SECONDS = 0.2
TAIL_LINES = 30


@dataclass
class Stage:
    name: str
    commands: Sequence[Sequence[object]]
    environment: dict[str, str] = field(default_factory=dict)
    live: bool = False  # Shows all of its output as it comes, so it must run alone.
    result: str = "not reached"
    seconds: float = 0
    output: str = ""

    def count(self, outcome: str) -> int:
        """Of the tests that pytest or Catch2 sums up as "passed" or "skipped"."""
        totals = re.findall(r"^(?:test cases:.*|.* in [\d.]+s.*)$", self.output, re.MULTILINE)
        found = re.search(rf"(\d+) {outcome}", totals[-1]) if totals else None
        return int(found[1]) if found else 0

    def remark(self) -> str:
        last_line = self.output.rstrip().rpartition("\n")[2].strip("= ")
        return "" if last_line.startswith(("|", "$")) else last_line[:80]


class Runner:
    def __init__(self, environment: dict[str, str], log: Path, deadline: float) -> None:
        self.environment, self.log, self.deadline = environment, log, deadline
        self.lock = threading.Lock()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.stages: list[Stage] = []
        log.write_text("")

    def say(self, text: str, *, shown: str | None = None) -> None:
        """Logs `text`, and prints it or `shown`."""
        with self.lock, self.log.open("a", encoding="utf-8") as log:
            log.write(text)
            print(text if shown is None else shown, end="", flush=True)

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic() - GRACE_SECONDS

    def run(self, *stages: Stage, at_once: int = 1, seconds: float = math.inf) -> bool:
        """Starts them in order, each for `seconds` at most. Returns whether all passed."""
        self.stages += stages
        with ThreadPoolExecutor(at_once) as pool:
            try:
                list(pool.map(lambda stage: self._run(stage, seconds), stages))
            except BaseException:  # Ctrl-C does not reach timeout's process group.
                self.deadline = 0
                for process in self.processes:
                    process.terminate()
                raise
        return all(stage.result == "ok" for stage in stages)

    def print_table(self) -> None:
        lines = [f"\n{'Stage':24}{'Result':12}{'Seconds':>8}{'Skipped':>8}  Last line"]
        for stage in self.stages:
            figures = f"{stage.seconds:8.0f}{stage.count('skipped'):8}"
            lines.append(f"{stage.name:24}{stage.result:12}{figures}  {stage.remark()}".rstrip())
        self.say("\n".join([*lines, f"The whole log: {self.log}\n"]))

    def _run(self, stage: Stage, seconds: float) -> None:
        if self.seconds_left() < 1:
            return
        began, status = time.monotonic(), 0
        for command in stage.commands:
            status = status or self._execute(stage, [str(word) for word in command], seconds)
        stage.seconds = time.monotonic() - began
        stage.result = "ok" if status == 0 else "TIMED OUT" if status in TIMED_OUT else "FAILED"
        if status == 0 and stage.count("skipped") > stage.count("passed"):
            stage.result = "SKIPPED"
        heading = f"--- {stage.name}: {stage.result} after {stage.seconds:.0f} s\n"
        lines = [] if stage.live else stage.output.splitlines(keepends=True)
        shown = lines if status else [line for line in lines if "SKIPPED" in line]
        self.say("".join([heading, *lines]), shown="".join([heading, *shown[-TAIL_LINES:]]))

    def _execute(self, stage: Stage, command: list[str], seconds: float) -> int:
        def note(text: str) -> None:
            stage.output += text
            if stage.live:
                self.say(text)

        note(f"$ {shlex.join(command)}\n")
        seconds = max(1, min(seconds, self.seconds_left()))  # timeout takes 0 for no limit.
        limit = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", f"{seconds:.0f}"]
        # A file, since a stray child could hold a pipe open past the limit.
        with (
            tempfile.NamedTemporaryFile() as sink,
            open(sink.name, encoding="utf-8", errors="replace") as output,
        ):
            process = subprocess.Popen(
                [*limit, *command],
                cwd=ROOT,
                env=self.environment | stage.environment,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=subprocess.STDOUT,
            )
            self.processes.append(process)
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
                note(output.read())
                if process.returncode is not None:
                    return 128 - status if (status := process.returncode) < 0 else status


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def argument_parser(description: str | None, folder: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / folder, metavar="DIR", help=f"default: {folder}")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    add("--minutes", type=positive, default=MINUTES, help="for all of it; default: %(default)s")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="default: every core")
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    arguments = parser.parse_args(argv)
    arguments.deadline = time.monotonic() + 60 * arguments.minutes
    if arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}. Give 1 or more.")
    arguments.out = arguments.out.absolute()
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out}: {error.strerror}")
    return arguments
