#!/usr/bin/env python3
"""compare.py on the other kinds of net that Caffe's users run. The command line is the same."""

from __future__ import annotations

import sys

import compare
from nets import FILLER, NETS, Builder, Net, shape_of


def conv_with(b: Builder, x: str, n: int, settings: str, kind: str = "Convolution") -> str:
    return b.add(kind, [x], f"convolution_param {{ num_output: {n} {settings} {FILLER} }}")


def prelu(b: Builder, x: str) -> str:
    return b.add("PReLU", [x], in_place=True)


def superres(b: Builder, x: str) -> str:
    """Like VDSR: a deep stack on one large plane."""
    y = x
    for _ in range(11):
        y = b.conv_relu(y, 64, 3, p=1)
    return b.add("Eltwise", [x, b.conv(y, 1, 3, p=1)])


def pose(b: Builder, x: str) -> str:
    """Like OpenPose: 7x7 stages on odd channel counts."""
    for n in (64, 128, 256):
        x = b.pool(b.conv_relu(x, n, 3, p=1), 2, 2)
    features = prelu(b, b.conv(x, 128, 3, p=1))
    x = features
    for _ in range(2):
        heads = []
        for n in (38, 19):
            y = x
            for _ in range(3):
                y = b.conv_relu(y, 128, 7, p=3)
            heads.append(b.conv(b.conv_relu(y, 128, 1), n, 1))
        x = b.add("Concat", [*heads, features])
    return b.conv(x, 19, 1)


def segmenter(b: Builder, x: str) -> str:
    """Like DeepLab with FCN's upsampling: dilation, a deconvolution for each class, a loss at every pixel."""
    for n in (32, 64, 128):
        x = b.pool(b.conv_relu(x, n, 3, p=1), 2, 2)
    for _ in range(2):
        x = b.relu(conv_with(b, x, 256, "kernel_size: 3 pad: 2 dilation: 2"))
    arms = [b.relu(conv_with(b, x, 256, f"kernel_size: 3 pad: {d} dilation: {d}")) for d in (6, 12)]
    x = b.conv(b.dropout(b.add("Eltwise", arms)), 21, 1)
    return conv_with(
        b, x, 21, "kernel_size: 16 stride: 8 pad: 4 group: 21 bias_term: false", "Deconvolution"
    )


def faces(b: Builder, x: str) -> str:
    """Like SphereFace-20: PReLU, and many classes."""
    for n, blocks in ((64, 1), (128, 2), (256, 4), (512, 1)):
        x = prelu(b, b.conv(x, n, 3, 2, 1))
        for _ in range(blocks):
            x = b.add("Eltwise", [x, prelu(b, b.conv(prelu(b, b.conv(x, n, 3, p=1)), n, 3, p=1))])
    return b.dense(b.dense(x, 512), 10572)


def gated(b: Builder, x: str) -> str:
    """Like EfficientNet: inverted residuals with Swish and a gate for each channel."""

    def swish(x: str) -> str:
        return b.add("Swish", [x])

    x, channels = swish(b.conv_norm(x, 32, 3, s=2)), 32
    for n, k, stride in (
        (24, 3, 2),
        (24, 3, 1),
        (40, 5, 2),
        (40, 5, 1),
        (80, 3, 2),
        (80, 3, 1),
        (192, 5, 2),
        (192, 5, 1),
    ):
        wide = 4 * channels
        y = swish(b.conv_norm(swish(b.conv_norm(x, wide, 1)), wide, k, stride, g=wide))
        gate = b.add("Sigmoid", [b.dense(swish(b.dense(b.global_pool(y), channels // 4)), wide)])
        y = b.conv_norm(b.add("Scale", [y, gate], "scale_param { axis: 0 }"), n, 1)
        x, channels = b.add("Eltwise", [x, y]) if stride == 1 else y, n
    return b.dense(b.global_pool(swish(b.conv_norm(x, 1280, 1))), 1000)


def video(b: Builder, x: str) -> str:
    """Like C3D: convolution and pooling over three axes."""
    for n in (32, 64, 128, 256):
        x = b.pool(b.conv_relu(x, n, 3, p=1), 2, 2)
    return b.dense(b.dropout(b.relu(b.dense(x, 1024))), 101)


def signal(b: Builder, x: str) -> str:
    """Convolution along one axis, as for sound and DNA."""
    for n in (320, 480, 960):
        x = b.relu(conv_with(b, x, n, "kernel_h: 1 kernel_w: 8"))
        x = b.add(
            "Pooling",
            [x],
            "pooling_param { pool: MAX kernel_h: 1 kernel_w: 4 stride_h: 1 stride_w: 4 }",
        )
    return b.dense(b.relu(b.dense(x, 925)), 919)


def lstm(b: Builder, x: str) -> str:
    """Two layers over 64 steps, as in reading text or captioning."""
    swap = "permute_param { order: 1 order: 0 }"
    ones = f'dummy_data_param {{ {shape_of(64, b.batch)} data_filler {{ type: "constant" value: 1 }} }}'
    cont, x = b.add("DummyData", [], ones), b.add("Permute", [x], swap)
    for _ in range(2):
        x = b.add(
            "LSTM",
            [x, cont],
            'recurrent_param { num_output: 256 weight_filler { type: "uniform" min: -0.05 max: 0.05 } }',
        )
    return b.dense(b.add("Permute", [x], swap), 37)


def mlp(b: Builder, x: str) -> str:
    for n in (1024, 1024, 512, 256):
        x = b.dropout(b.add("TanH", [b.norm(b.dense(x, n))]))
    return b.dense(x, 50)


NETS.clear()
NETS.update(
    superres=Net(superres, (1, 360, 480), 1, 4, classifies=False),
    pose=Net(pose, (3, 368, 368), 1, 10, labels=(46, 46)),
    segmenter=Net(segmenter, (3, 320, 480), 1, 8, labels=(320, 480)),
    faces=Net(faces, (3, 112, 96), 16, 256),
    gated=Net(gated, (3, 224, 224), 8, 128),
    video=Net(video, (3, 16, 112, 112), 1, 16),
    signal=Net(signal, (4, 1, 1000), 16, 256),
    lstm=Net(lstm, (64, 256), 32, 128),
    mlp=Net(mlp, (600,), 256, 1024),
)

if __name__ == "__main__":
    sys.exit(compare.main())
