#!/usr/bin/env python3
"""Times Doppio beside its peers on the same jobs in one run. See README.md."""

from __future__ import annotations

import argparse
import csv
import importlib.util
import math
import multiprocessing
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import caffe_cli
import peers
import torch
from nets import NETS
from peers import Job

Times = dict[str, float]
PRECISIONS = ("fp32", "tf32", "bf16", "int8")


def cpu_peers(job: Job) -> Times:
    times = {} if job.precision == "int8" else {"torch": peers.step_ms(peers.pytorch(job), job)}
    for name in () if job.train else ("onnxruntime", "openvino"):
        if importlib.util.find_spec(name) and (job.precision != "bf16" or name == "openvino"):
            times[name] = peers.step_ms(getattr(peers, name)(job), job)
    return times


def gpu_peers(job: Job, compiled: bool, gpu: Any, all_compiled: Any) -> Times:
    """Jobs compile side by side, but tune and time with the GPU to themselves."""
    steps = {}
    try:
        with gpu:
            steps["torch"] = peers.pytorch(job)
            peers.step_ms(steps["torch"], job, rounds=1, round_s=0)
            torch.cuda.empty_cache()
        if compiled:
            steps["compile"] = peers.pytorch(job, compiled=True)
            steps["compile"]()
            torch.cuda.empty_cache()
    finally:
        all_compiled.wait()
    with gpu:
        times = {
            name: peers.step_ms(step, job, rounds=3, round_s=0.15) for name, step in steps.items()
        }
        for name, step in steps.items():
            times[f"{name}+graph"] = peers.step_ms(peers.graphed(step), job, rounds=3, round_s=0.15)
        steps.clear()
        torch.cuda.empty_cache()
    return times


def all_gpu_peers(jobs: list[Job], compiled: bool) -> list[Times]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        gpu, barrier = manager.Lock(), manager.Barrier(len(jobs))
        futures = [pool.submit(gpu_peers, job, compiled, gpu, barrier) for job in jobs]
    for job, future in zip(jobs, futures):
        if future.exception():
            print(f"{job}: the peer failed: {future.exception()!r:.300}", file=sys.stderr)
    return [{} if future.exception() else future.result() for future in futures]


def recorded_peer(job: Job) -> Times:
    with Path(__file__).with_name("h100.tsv").open() as table:
        rows = {row["job"]: row for row in csv.DictReader(table, delimiter="\t")}
    if str(job) not in rows:
        sys.exit(f"h100.tsv has no row for {job}")
    return {"recorded": float(rows[str(job)]["compile+graph"])}


def peer_times(jobs: list[Job], args: argparse.Namespace) -> Iterable[Times]:
    if args.recorded:
        return map(recorded_peer, jobs)
    return all_gpu_peers(jobs, not args.no_compile) if args.gpu else map(cpu_peers, jobs)


def parse_jobs(text: str, args: argparse.Namespace) -> list[Job]:
    name, _, rest = text.partition(":")
    return [parse_job(f"{each}:{rest}", args) for each in (NETS if name == "all" else [name])]


def parse_job(text: str, args: argparse.Namespace) -> Job:
    name, mode, *rest = text.split(":")
    net = NETS[name]
    batch = int(rest[0]) if rest and rest[0] else net.gpu_batch if args.gpu else net.cpu_batch
    precision = rest[1] if rest[1:] else args.precision
    if mode not in ("train", "infer") or precision not in PRECISIONS:
        sys.exit(f"{text}: expected train or infer, and one of {PRECISIONS}")
    if precision == "int8" and (mode == "train" or args.gpu):
        sys.exit(f"{text}: the peers have int8 only for inference on the CPU")
    return Job(name, net, mode == "train", batch, precision, args.gpu, args.threads)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="NET|all:train|infer[:BATCH[:PRECISION]]")
    parser.add_argument("--doppio", type=Path, help="this project's caffe executable")
    parser.add_argument("--bvlc", type=Path, help="Caffe 1.0's executable")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument(
        "--no-compile", action="store_true", help="skip torch.compile, which takes minutes"
    )
    parser.add_argument(
        "--recorded", action="store_true", help="with --gpu: take the peer's times from h100.tsv"
    )
    parser.add_argument("--precision", default="fp32", choices=PRECISIONS)
    parser.add_argument(
        "--flag",
        action="append",
        default=[],
        help="passed to Doppio last, as in --flag=--engine=cuda",
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--at-least", type=float, default=0, help="exit 1 under this geometric mean"
    )
    args = parser.parse_args()

    jobs = [job for text in args.jobs for job in parse_jobs(text, args)]
    ratios = []
    for job, times in zip(jobs, peer_times(jobs, args)):
        if not times:
            continue
        steps = max(1, int(300 / min(times.values())))
        if args.bvlc and job.precision == "fp32":
            times["caffe-1.0"] = caffe_cli.step_ms(args.bvlc, job, max(1, steps // 5), [])
        row = f"{job!s:32}" + "".join(f"  {name} {ms:.3f}" for name, ms in times.items())
        if args.doppio:
            ours = caffe_cli.step_ms(
                args.doppio, job, steps, [f"--precision={job.precision}", *args.flag]
            )
            ratios.append(min(times.values()) / ours)
            row += f"  | doppio {ours:.3f} ms, {ratios[-1]:.2f}x the best peer"
        print(row, flush=True)
    if not args.doppio:
        return 0
    mean = math.prod(ratios) ** (1 / len(ratios)) if len(ratios) == len(jobs) else 0.0
    print(f"geometric mean {mean:.2f}x, worst {min(ratios, default=0):.2f}x")
    return int(mean == 0 or mean < args.at_least)


if __name__ == "__main__":
    sys.exit(main())
