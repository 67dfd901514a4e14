"""Times a fully convolutional net, such as MTCNN's P-Net, on image pyramids, with any `caffe`.

    pyramid.py det1.prototxt det1.caffemodel [--gpu]

The input's size changes at every call. It runs under Caffe 1.0's Python 3.6 too.
"""

import argparse
import resource
import time
from collections.abc import Iterator

import numpy as np

import caffe


def pyramid(height: int, width: int) -> "Iterator[tuple[int, int]]":
    """MTCNN's scales for faces of 20 pixels and more."""
    scale = 12 / 20
    while min(height, width) * scale >= 12:
        yield int(np.ceil(height * scale)), int(np.ceil(width * scale))
        scale *= 0.709


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("weights")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--images", type=int, default=40)
    options = parser.parse_args()
    if options.gpu:
        caffe.set_mode_gpu()
    net = caffe.Net(options.model, caffe.TEST, weights=options.weights)
    data = net.blobs[net.inputs[0]]
    numbers = np.random.RandomState(0)
    pixels = numbers.uniform(-1, 1, (1, 3, 400, 500)).astype(np.float32)
    net.forward()

    for name, spread in ("one image size", 0), ("every image another size", 80):
        totals, slowest = [], 0.0
        for _ in range(options.images):
            more_height, more_width = numbers.randint(-spread, spread + 1, 2)
            calls = []
            for height, width in pyramid(480 + more_height, 640 + more_width):
                start = time.perf_counter()
                data.reshape(1, 3, height, width)
                data.data[...] = pixels[:, :, :height, :width]
                net.forward()
                calls.append((time.perf_counter() - start) * 1e3)
            totals.append(sum(calls))
            slowest = max(slowest, *calls)
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(
            f"{name}: {np.median(totals):.2f} ms a pyramid (median; mean {np.mean(totals):.2f}), "
            f"slowest call {slowest:.1f} ms, peak memory {megabytes} MiB"
        )


if __name__ == "__main__":
    main()
