"""Times relatives of the nets in kinds.py, with other shapes, windows and activations.

    python3 bench/relatives.py --doppio build/tools/caffe --gpu all:train::bf16

The arguments are those of compare.py, with `all` standing for these nets.
"""

import sys

import compare
from kinds import conv_with, prelu
from nets import NETS, Builder, Net


def leaky(b: Builder, x: str) -> str:
    return b.add("ReLU", [x], "relu_param { negative_slope: 0.1 }", in_place=True)


def up(b: Builder, x: str, n: int) -> str:
    return conv_with(b, x, n, "kernel_size: 4 stride: 2 pad: 1 bias_term: false", "Deconvolution")


def darknet(b: Builder, x: str) -> str:
    """Like YOLOv3: leaky ReLU before each sum, and a head on two scales."""
    x = leaky(b, b.conv_norm(x, 32, 3))
    stages = []
    for n, blocks in ((64, 1), (128, 2), (256, 2), (512, 2)):
        x = leaky(b, b.conv_norm(x, n, 3, 2))
        for _ in range(blocks):
            y = leaky(b, b.conv_norm(leaky(b, b.conv_norm(x, n // 2, 1)), n, 3))
            x = b.add("Eltwise", [x, y])
        stages.append(x)
    x = b.add("Concat", [leaky(b, b.norm(up(b, x, 128))), stages[-2]])
    return b.conv(leaky(b, b.conv_norm(x, 256, 3)), 75, 1)


def translator(b: Builder, x: str) -> str:
    """Like pix2pix: 4 x 4 windows at stride 2, down and up, with a picture as the result."""
    for n in (64, 128, 256, 512):
        x = leaky(b, b.norm(b.conv(x, n, 4, 2, 1, bias=False)))
    for n in (256, 128, 64):
        x = b.relu(b.norm(up(b, x, n)))
    return b.add("TanH", [up(b, x, 3)])


def restorer(b: Builder, x: str) -> str:
    """Like FSRCNN: few channels, PReLU, and a wide deconvolution."""
    y = prelu(b, b.conv(prelu(b, b.conv(x, 56, 5, 2, 2)), 12, 1))
    for _ in range(4):
        y = prelu(b, b.conv(y, 12, 3, p=1))
    y = prelu(b, b.conv(y, 56, 1))
    return conv_with(b, y, 1, "kernel_size: 8 stride: 2 pad: 3", "Deconvolution")


def factored(b: Builder, x: str) -> str:
    """Like Inception v3 and ERFNet: 1 x 7 and 7 x 1 windows, here with ELU."""

    def line(x: str, n: int, down: int, across: int) -> str:
        window = f"kernel_h: {down} kernel_w: {across} pad_h: {down // 2} pad_w: {across // 2}"
        return b.add("ELU", [conv_with(b, x, n, window)])

    x = b.pool(b.add("ELU", [b.conv(x, 48, 5, 2)]), 3, 2)
    for n in (80, 160, 320):
        for _ in range(2):
            long = line(line(line(x, n, 1, 1), n, 1, 7), n, 7, 1)
            x = b.add("Concat", [long, line(b.pool(x, 3, 1, 1, "AVE"), n // 2, 1, 1)])
        x = b.pool(x, 3, 2)
    return b.dense(b.dropout(b.global_pool(x)), 365)


def volumes(b: Builder, x: str) -> str:
    """A 3-D ResNet, as for scans: strides and BatchNorm over three axes."""
    for n in (24, 48, 96, 192):
        x = b.relu(b.conv_norm(x, n, 3, 2))
        y = b.conv_norm(b.relu(b.conv_norm(x, n, 3)), n, 3)
        x = b.relu(b.add("Eltwise", [x, y]))
    return b.dense(x, 3)


def heartbeat(b: Builder, x: str) -> str:
    """A 1-D ResNet with long filters, as for electrocardiograms."""

    def line(x: str, n: int, stride: int) -> str:
        window = f"kernel_h: 1 kernel_w: 15 pad_h: 0 pad_w: 7 stride_h: 1 stride_w: {stride}"
        return b.norm(conv_with(b, x, n, f"{window} bias_term: false"))

    for n in (64, 128, 192, 256):
        x = b.relu(line(x, n, 4))
        x = b.relu(b.add("Eltwise", [x, line(b.dropout(b.relu(line(x, n, 1))), n, 1)]))
    return b.dense(x, 6)


def grouped(b: Builder, x: str) -> str:
    """Like ResNeXt and RegNet: groups of 8 channels, here with ReLU6."""

    def unit(x: str, n: int, k: int, stride: int = 1, groups: int = 1) -> str:
        return b.add("ReLU6", [b.conv_norm(x, n, k, stride, groups)])

    x = unit(x, 32, 3, 2)
    for n, blocks in ((56, 1), (152, 2), (368, 3)):
        for block in range(blocks):
            y = b.conv_norm(unit(unit(x, n, 1), n, 3, 1 if block else 2, n // 8), n, 1)
            x = b.add("Eltwise", [x, y]) if block else y
    return b.dense(b.global_pool(x), 1000)


def scorer(b: Builder, x: str) -> str:
    """A perceptron of odd widths, as for tables of features."""
    for n in (2000, 1000, 500, 250):
        x = b.dropout(b.add("Sigmoid", [b.dense(x, n)]))
    return b.dense(x, 30)


RELATIVES = {
    "darknet": Net(darknet, (3, 352, 416), 1, 24, labels=(44, 52)),
    "translator": Net(translator, (3, 256, 256), 1, 40, classifies=False),
    "restorer": Net(restorer, (1, 540, 720), 1, 12, classifies=False),
    "factored": Net(factored, (3, 235, 235), 4, 96),
    "volumes": Net(volumes, (1, 80, 96, 80), 1, 12),
    "heartbeat": Net(heartbeat, (12, 1, 4096), 8, 192),
    "grouped": Net(grouped, (3, 192, 192), 8, 160),
    "scorer": Net(scorer, (784,), 100, 600),
}

if __name__ == "__main__":
    NETS.clear()
    NETS.update(RELATIVES)
    sys.exit(compare.main())
