"""Times Predictor on ResNet-50 with arrays of bytes, and forward(data=x) with floats.

    PYTHONPATH=build/python python3 bench/predictor.py [--gpu]

A figure is that of the quickest of five rounds, after two that warm up.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import caffe

MODEL = Path(__file__).resolve().parents[1] / "models/resnet50/deploy.prototxt"
RANDOM = np.random.default_rng(0)


def quickest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[2:])


def save_weights(path: Path) -> None:
    """Random ones, with statistics that keep the activations finite."""
    net = caffe.Net(MODEL, caffe.TEST)
    for name, blobs in net.params.items():
        if net.layer_dict[name].type == "BatchNorm":
            blobs[1].data, blobs[2].data = 2, 1
    net.save(path)


def rate(predictor: caffe.Predictor, threads: int, calls: int, pictures: int) -> float:
    """Images a second, where each thread makes that many calls of that many pictures."""
    pixels = RANDOM.integers(256, size=(pictures, 224, 224, 3), dtype=np.uint8)

    def serve(_: int) -> None:
        for _ in range(calls):
            predictor.predict_all(pixels)

    with ThreadPoolExecutor(threads) as pool:
        return threads * calls * pictures / quickest(lambda: list(pool.map(serve, range(threads))))


def time_cpu(weights: Path) -> None:
    caffe.set_threads(1)
    predictor = caffe.Predictor(MODEL, weights)
    one, two = (rate(predictor, threads, calls=8, pictures=1) for threads in (1, 2))
    print(f"One thread {one:.1f} images/s, two {two:.1f}: {two / one:.2f}x")


def time_gpu(weights: Path) -> None:
    for crop in True, False:
        predictor = caffe.Predictor(MODEL, weights, gpu=0, precision="bf16", crop=crop)
        for threads, calls, pictures in (1, 1, 4096), (1, 16, 256), (2, 8, 256), (1, 200, 1):
            images = rate(predictor, threads, calls, pictures)
            print(f"bf16, crop={crop}, {threads} x {pictures} pictures: {images:.0f} images/s")
    caffe.set_mode_gpu()
    net = caffe.Net(MODEL, caffe.TEST, weights=weights)
    x = RANDOM.uniform(-2, 2, (64, 3, 224, 224)).astype(np.float32)
    net.blobs["data"].reshape(*x.shape)

    def assign() -> None:
        net.blobs["data"].data[...] = x
        net.forward()

    def report(name: str, call: Callable[[], object]) -> None:
        seconds = quickest(lambda: [call() for _ in range(10)]) / 10
        print(f"tf32, batch 64, {name}: {seconds * 1e3:.2f} ms", flush=True)

    report("forward(data=x)", lambda: net.forward(data=x))
    report("forward()", net.forward)
    report("data[...] = x; forward()", assign)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    measure = time_gpu if parser.parse_args().gpu else time_cpu
    caffe.init_log(2)
    with tempfile.TemporaryDirectory() as folder:
        save_weights(weights := Path(folder, "weights.caffemodel"))
        measure(weights)


if __name__ == "__main__":
    main()
