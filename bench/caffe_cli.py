"""Times a `caffe` executable, this project's or Caffe 1.0's, through its command line."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

from peers import Job

ROUNDS = 5
LOG_LINE = re.compile(r"^I\d+ (\d+):(\d+):([\d.]+) .*\] Iteration \d+ \(.*loss = ", re.MULTILINE)


def run(binary: Path, job: Job, command: list[str], folder: Path, flags: list[str]) -> str:
    threads = {
        name: str(job.threads)
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    }
    line = [str(binary.absolute()), *command, *flags, *(["--gpu=0"] if job.gpu else [])]
    done = subprocess.run(
        line, cwd=folder, env=os.environ | threads, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{binary} failed on {job}:\n{done.stderr[-800:]}")
    return done.stderr + done.stdout


def step_ms(binary: Path, job: Job, steps: int, flags: list[str]) -> float:
    """Training: the median gap between the log's loss lines. Inference: `caffe time`'s forward pass."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "net.prototxt").write_text(job.prototxt)
        if not job.train:
            command = [
                "time",
                "--model=net.prototxt",
                "--phase=TEST",
                f"--iterations={steps * ROUNDS}",
            ]
            return float(
                re.findall(
                    r"Average Forward pass: (\S+) ms", run(binary, job, command, folder, flags)
                )[0]
            )
        (folder / "solver.prototxt").write_text(
            'net: "net.prototxt" base_lr: 1e-7 lr_policy: "fixed" momentum: 0.9 weight_decay: 5e-4 solver_mode: CPU '
            f"display: {steps} max_iter: {steps * ROUNDS + 1} snapshot_after_train: false"
        )
        log = run(binary, job, ["train", "--solver=solver.prototxt"], folder, flags)
    stamps = [3600 * int(h) + 60 * int(m) + float(s) for h, m, s in LOG_LINE.findall(log)]
    return (
        1e3
        * statistics.median((later - earlier) % 86400 for earlier, later in pairwise(stamps))
        / steps
    )
