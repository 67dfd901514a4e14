"""Runs the programs under test within limits, and runs and reports the cases."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import os
import re
import resource
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

KINDS = ("REFUSE", "SAME", "SAFE")
TIME_LIMIT_S = 10
MEMORY_LIMIT = (
    1 << 30
)  # Resident bytes. Address space is not limited, since CUDA and sanitizers reserve a lot.
OUTPUT_LIMIT = 4 << 20

LOG_PREFIX = re.compile(r"^[IWEF]\d{4,8} [\d:.]+ +\w+ [^\]]*\] ?")
INFO_LINE = re.compile(r"I\d{4,8} \d\d:")
PROTOTXT_LINE = re.compile(r'\s*(\w+ \{|\}|\w+: (".*"|[\w.+-]+))?\s*$')
STACK_LINE = re.compile(r"\s+@ |PC: @|\*\*\* ")


class Failure(Exception):
    """The programs under test did not do what the case demands."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


@dataclass(frozen=True)
class Run:
    """A finished command. A negative status is the signal that ended it."""

    status: int
    output: str

    @property
    def message(self) -> list[str]:
        """The warnings and errors: all but informational log lines, the prototxt that they echo, and stack traces."""
        lines, routine = [], False
        for line in self.output.splitlines():
            routine = bool(INFO_LINE.match(line) or (routine and PROTOTXT_LINE.match(line)))
            if line.strip() and not routine and not STACK_LINE.match(line):
                lines.append(LOG_PREFIX.sub("", line))
        return lines

    @property
    def ending(self) -> str:
        return (
            f"killed by {signal.Signals(-self.status).name}"
            if self.status < 0
            else f"exit status {self.status}"
        )

    @property
    def quote(self) -> str:
        return f" [said: {self.message[-1].strip()[:160]}]" if self.message else " [said nothing]"

    def lacks(self, words: Sequence[str], usual: Sequence[str] = ()) -> list[str]:
        """The words missing from the message, less its `usual` lines. "a|b" accepts either; case is ignored."""

        def pattern(choice: str) -> str:
            return (
                r"(?<!\d)" * choice[0].isdigit()
                + re.escape(choice)
                + r"(?!\d)" * choice[-1].isdigit()
            )

        text = "\n".join(line for line in self.message if line not in usual)
        return [
            word
            for word in words
            if not re.search("|".join(map(pattern, word.split("|"))), text, re.IGNORECASE)
        ]


class Process:
    """A running command, watched for time and memory."""

    def __init__(self, argv: Sequence[str], folder: Path, file_limit: int | None) -> None:
        def set_limits() -> None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            if file_limit is not None:  # Writes past the limit fail, as they do on a full disk.
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))

        self._deadline = time.monotonic() + TIME_LIMIT_S
        self._output = bytearray()
        self._child = subprocess.Popen(
            argv,
            cwd=folder,
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "GLOG_logtostderr": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=set_limits,  # noqa: PLW1509 (it takes no lock)
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._child.stdout
        with self._child.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                self._output += chunk
                del self._output[:-OUTPUT_LIMIT]

    def _resident_bytes(self) -> int:
        try:
            return (
                int(Path(f"/proc/{self._child.pid}/statm").read_text().split()[1])
                * resource.getpagesize()
            )
        except OSError:
            return 0

    @property
    def output(self) -> str:
        return bytes(self._output).decode(errors="replace")

    def runs_until(self, condition: Callable[[], object], awaited: str) -> bool:
        """Waits for the condition. False if the command ended first."""
        while self._child.poll() is None:
            if condition():
                return True
            require(
                time.monotonic() < self._deadline, f"{awaited} did not come within {TIME_LIMIT_S} s"
            )
            require(
                self._resident_bytes() <= MEMORY_LIMIT,
                f"used more than {MEMORY_LIMIT >> 20} MiB of memory",
            )
            time.sleep(0.0005)
        return False

    def send(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def finish(self) -> Run:
        self.runs_until(lambda: False, "the end of the command")
        self._reader.join(TIME_LIMIT_S)
        return Run(self._child.returncode, self.output)

    def kill(self) -> None:
        if self._child.poll() is None:
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
        self._reader.join(TIME_LIMIT_S)


@dataclass(frozen=True)
class Box:
    """A folder in which the programs under test run."""

    programs: Path
    folder: Path

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def inner(self, name: str) -> Box:
        (self / name).mkdir()
        return Box(self.programs, self / name)

    def write(self, name: str, content: str | bytes) -> None:
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def read(self, name: str) -> bytes:
        require((self / name).is_file(), f"{name} was not written")
        return (self / name).read_bytes()

    def contents(self) -> dict[str, bytes | None]:
        """Every file and folder, except the lock files that reading an LMDB makes."""
        paths = [path for path in self.folder.rglob("*") if path.name != "lock.mdb"]
        return {
            str(path.relative_to(self.folder)): path.read_bytes() if path.is_file() else None
            for path in paths
        }

    @contextlib.contextmanager
    def start(self, argv: Sequence[str], file_limit: int | None = None) -> Iterator[Process]:
        program = self.programs / argv[0]
        require(os.access(program, os.X_OK), f"there is no program {program}")
        process = Process([str(program), *argv[1:]], self.folder, file_limit)
        try:
            yield process
        finally:
            process.kill()

    def run(self, argv: Sequence[str], file_limit: int | None = None) -> Run:
        with self.start(argv, file_limit) as process:
            return process.finish()


@dataclass(frozen=True)
class Case:
    kind: str
    name: str
    check: Callable[[Box], None]


def main(cases: Sequence[Case]) -> int:
    assert len({case.name for case in cases}) == len(cases), "two cases share a name"
    parser = argparse.ArgumentParser(
        description="Checks how Caffe's programs take bad input, odd input and mishaps."
    )
    parser.add_argument(
        "bin_dir",
        type=Path,
        metavar="BIN_DIR",
        help="has caffe, convert_imageset, compute_image_mean",
    )
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="a case, or a pattern such as 'net-*'"
    )
    parser.add_argument("--kind", type=str.upper, choices=KINDS)
    parser.add_argument("--keep", action="store_true", help="keep the folders of failed cases")
    options = parser.parse_args()
    chosen = [
        case
        for case in cases
        if options.kind in (None, case.kind)
        and any(fnmatch.fnmatch(case.name, only) for only in options.only or ["*"])
    ]
    if not options.bin_dir.is_dir():
        parser.error(f"{options.bin_dir} is not a folder")
    if not chosen:
        parser.error("no case matches")

    passed: list[Case] = []
    for case in chosen:
        folder = Path(tempfile.mkdtemp(prefix="faults-"))
        keep = False
        try:
            case.check(Box(options.bin_dir.absolute(), folder))
            passed.append(case)
            print(f"pass {case.kind:6} {case.name}", flush=True)
        except Failure as failure:
            keep = options.keep
            print(
                f"FAIL {case.kind:6} {case.name}: {failure}" + f" (kept in {folder})" * keep,
                flush=True,
            )
        finally:
            if not keep:
                shutil.rmtree(folder)
    for kind in KINDS:
        if total := sum(case.kind == kind for case in chosen):
            print(f"{kind}: {sum(case.kind == kind for case in passed)} of {total}")
    print(f"{len(passed)} passed, {len(chosen) - len(passed)} failed")
    return int(len(passed) < len(chosen))
