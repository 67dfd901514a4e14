"""Times Python's and C++'s calls beside the command line, on the same jobs.

    make TARGETS="programs bench_forward"
    PYTHONPATH=build/python python3 bench/interfaces.py [--gpu]

A figure is the mean call of the quickest round, in microseconds.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import caffe
from caffe import layers as L

BUILD = Path(caffe.__file__).resolve().parents[2]
ROUNDS = 10
# The batch, the image's side, and each 5 x 5 convolution's channels.
NETS = {"LeNet, batch 1": (1, 28, [20, 50]), "LeNet, batch 64": (64, 28, [20, 50])}
GPU_NETS = {"wide, batch 64": (64, 96, [64, 256, 512])}


def write_net(path: str, sizes: tuple[int, int, list[int]], trains: bool) -> None:
    batch, side, widths = sizes
    xavier = {"type": "xavier"}
    shape = {"dim": [batch, 1, side, side]}
    top = L.DummyData(shape=shape, data_filler={"value": 1}) if trains else L.Input(shape=shape)
    for width in widths:
        top = L.Convolution(top, num_output=width, kernel_size=5, weight_filler=xavier)
        top = L.Pooling(top, kernel_size=2, stride=2)
    top = L.ReLU(L.InnerProduct(top, num_output=500, weight_filler=xavier), in_place=True)
    top = L.InnerProduct(top, num_output=10, weight_filler=xavier)
    top = L.SoftmaxWithLoss(top, L.DummyData(shape={"dim": [batch]})) if trains else L.Softmax(top)
    Path(path).write_text(str(top.to_proto()))


def numbers(pattern: str, *command: str | Path) -> list[float]:
    environment = {**os.environ, "GLOG_minloglevel": "0", "GLOG_logtostderr": "1"}
    ended = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    return [float(x) for x in re.findall(pattern, ended.stderr + ended.stdout)]


def quickest(call: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return min(times) * 1e6


def with_and_without_views(net: caffe.Net, call: Callable[[], object], calls: int) -> list[float]:
    plain = quickest(call, calls)
    views = [blob.data for blobs in net.params.values() for blob in blobs]
    viewed = quickest(call, calls)
    del views
    return [plain, viewed]


def time_forward(gpu: bool, calls: int) -> list[float]:
    flags = ["--model=deploy", "--phase=TEST", f"--iterations={ROUNDS * calls}", *["--gpu=0"] * gpu]
    passes = numbers(r"backward time: (\S+)", BUILD / "tools/caffe", "time", *flags)
    program = np.reshape(passes, (ROUNDS, calls)).mean(axis=1).min() * 1e3
    arguments = "deploy", "gpu" if gpu else "cpu", str(ROUNDS), str(calls)
    cpp = min(numbers(r"\S+", BUILD / "bench_forward", *arguments)) * 1e3
    net = caffe.Net("deploy", caffe.TEST)
    image = net.blobs[net.inputs[0]]
    image.data[...] = np.random.default_rng(0).uniform(-1, 1, image.shape)
    return [program, cpp, *with_and_without_views(net, net.forward, calls)]


def time_step(gpu: bool, calls: int) -> list[float]:
    Path("solver").write_text(
        f'net: "train" base_lr: 1e-6 momentum: 0.9 lr_policy: "fixed" display: {calls} '
        f"max_iter: {ROUNDS * calls + 1} snapshot_after_train: false"
    )
    flags = ["--solver=solver", *["--gpu=0"] * gpu]
    program = 1e6 / max(numbers(r"\((\S+) iter/s", BUILD / "tools/caffe", "train", *flags))
    solver = caffe.get_solver("solver")
    return [program, np.nan, *with_and_without_views(solver.net, lambda: solver.step(1), calls)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--calls", type=int, default=20, help="in each round")
    parser.add_argument("--repeats", type=int, default=3, help="of all rounds, in turn")
    options = parser.parse_args()
    caffe.init_log(2)
    if options.gpu:
        caffe.set_mode_gpu()
    print(caffe.describe())
    print(f"{'':28}{'program':>10}{'C++':>10}{'Python':>10}{'with views':>12}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, sizes in (NETS | GPU_NETS if options.gpu else NETS).items():
            write_net("deploy", sizes, trains=False)
            write_net("train", sizes, trains=True)
            for job, measure in ("forward", time_forward), ("step", time_step):
                row = "{:28}{:10.0f}{:10.0f}{:10.0f}{:12.0f}"
                runs = [measure(options.gpu, options.calls) for _ in range(options.repeats)]
                figures = np.min(runs, axis=0)
                print(row.format(f"{name}, {job}", *figures).replace("nan", "  -"), flush=True)


if __name__ == "__main__":
    main()
