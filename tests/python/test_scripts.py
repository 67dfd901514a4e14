"""Whatever a script does, it sees what it would in a plan with no passes, and in Caffe 1.0."""

import os
import pickle
import subprocess
import sys

import numpy as np
from conftest import BUILD, HERE

SWITCH = BUILD / "lib/liboracle.so"
FIRST = int(os.environ.get("FIRST_SCRIPT", "0"))
COUNT = int(os.environ.get("SCRIPTS", "200"))


def results(python, *flags):
    command = [*python, HERE / "scripts.py", "seen", str(FIRST), str(COUNT), *flags]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout[-20:] + ended.stderr[-3000:]
    with open("seen", "rb") as file:
        return [pickle.load(file) for _ in range(COUNT)]


def compare(got_results, want_results):
    faults = []
    for (seed, text, got), (_, _, want) in zip(got_results, want_results, strict=True):
        assert [what for what, _ in got] == [what for what, _ in want]
        for index, ((what, a), (_, b)) in enumerate(zip(got, want)):
            assert np.isfinite(b).all()
            if a.shape != b.shape or not np.abs(a - b).max() <= 1e-3 * np.abs(b).max() + 1e-5:
                moves = "; ".join(move for move, _ in got[: index + 1])
                faults.append(
                    f"seed {seed}: {moves}\ngot {a.ravel()[:4]}, not {b.ravel()[:4]}\n{text}"
                )
                break
    seeds = " ".join(fault.split(":")[0][5:] for fault in faults)
    assert not faults, f"{len(faults)} differ: {seeds}\n" + "\n\n".join(sorted(faults, key=len)[:3])


def test_scripts_match_the_plan_with_no_passes():
    python = [sys.executable]
    compare(results(python, f"--poison={SWITCH}"), results(python, f"--oracle={SWITCH}"))


def test_scripts_match_caffe_1_0(caffe_1_0):
    compare(results([sys.executable], "--portable"), results(caffe_1_0, "--portable"))


def test_scripts_on_a_gpu_match_the_plan_with_no_passes(gpu):
    python = [sys.executable]
    got = results(python, "--gpu", "--fresh-views", f"--poison={SWITCH}")
    compare(got, results(python, "--fresh-views", f"--oracle={SWITCH}"))
