"""The benchmark networks, written as prototxt bodies from their papers' architectures."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

FILLER = 'weight_filler { type: "msra" }'


def shape_of(*dims: int) -> str:
    return "shape { " + " ".join(f"dim: {d}" for d in dims) + " }"


class Builder:
    """Collects layers; each method returns the name of the blob that it wrote."""

    def __init__(self, batch: int = 1) -> None:
        self.batch = batch
        self.lines: list[str] = []

    def add(self, kind: str, bottoms: list[str], body: str = "", in_place: bool = False) -> str:
        name = f"{kind.lower()}{len(self.lines)}"
        top = bottoms[0] if in_place else name
        inputs = " ".join(f'bottom: "{b}"' for b in bottoms)
        self.lines.append(f'layer {{ name: "{name}" type: "{kind}" {inputs} top: "{top}" {body} }}')
        return top

    def conv(
        self, x: str, n: int, k: int, s: int = 1, p: int = 0, g: int = 1, bias: bool = True
    ) -> str:
        shape = f"num_output: {n} kernel_size: {k} stride: {s} pad: {p} group: {g}"
        return self.add(
            "Convolution",
            [x],
            f"convolution_param {{ {shape} bias_term: {str(bias).lower()} {FILLER} }}",
        )

    def relu(self, x: str) -> str:
        return self.add("ReLU", [x], in_place=True)

    def conv_relu(self, x: str, n: int, k: int, s: int = 1, p: int = 0, g: int = 1) -> str:
        return self.relu(self.conv(x, n, k, s, p, g))

    def norm(self, x: str, in_place: bool = True) -> str:
        x = self.add("BatchNorm", [x], in_place=in_place)
        return self.add("Scale", [x], "scale_param { bias_term: true }", in_place=True)

    def conv_norm(self, x: str, n: int, k: int, s: int = 1, g: int = 1) -> str:
        return self.norm(self.conv(x, n, k, s, k // 2, g, bias=False))

    def pool(self, x: str, k: int, s: int, p: int = 0, how: str = "MAX") -> str:
        return self.add(
            "Pooling", [x], f"pooling_param {{ pool: {how} kernel_size: {k} stride: {s} pad: {p} }}"
        )

    def global_pool(self, x: str) -> str:
        return self.add("Pooling", [x], "pooling_param { pool: AVE global_pooling: true }")

    def dense(self, x: str, n: int) -> str:
        return self.add("InnerProduct", [x], f"inner_product_param {{ num_output: {n} {FILLER} }}")

    def lrn(self, x: str) -> str:
        return self.add("LRN", [x], "lrn_param { local_size: 5 alpha: 0.0001 beta: 0.75 }")

    def dropout(self, x: str) -> str:
        return self.add("Dropout", [x], "dropout_param { dropout_ratio: 0.5 }", in_place=True)


def lenet(b: Builder, x: str) -> str:
    x = b.pool(b.conv(x, 20, 5), 2, 2)
    x = b.pool(b.conv(x, 50, 5), 2, 2)
    return b.dense(b.relu(b.dense(x, 500)), 10)


def cifar10_quick(b: Builder, x: str) -> str:
    x = b.relu(b.pool(b.conv(x, 32, 5, p=2), 3, 2))
    x = b.pool(b.conv_relu(x, 32, 5, p=2), 3, 2, how="AVE")
    x = b.pool(b.conv_relu(x, 64, 5, p=2), 3, 2, how="AVE")
    return b.dense(b.dense(x, 64), 10)


def wide_head(b: Builder, x: str) -> str:
    for _ in range(2):
        x = b.dropout(b.relu(b.dense(x, 4096)))
    return b.dense(x, 1000)


def alexnet(b: Builder, x: str) -> str:
    x = b.pool(b.lrn(b.conv_relu(x, 96, 11, s=4)), 3, 2)
    x = b.pool(b.lrn(b.conv_relu(x, 256, 5, p=2, g=2)), 3, 2)
    for n, groups in ((384, 1), (384, 2), (256, 2)):
        x = b.conv_relu(x, n, 3, p=1, g=groups)
    return wide_head(b, b.pool(x, 3, 2))


def vgg16(b: Builder, x: str) -> str:
    for n, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            x = b.conv_relu(x, n, 3, p=1)
        x = b.pool(x, 2, 2)
    return wide_head(b, x)


def googlenet(b: Builder, x: str) -> str:
    """Without the two auxiliary heads."""
    stages = (
        ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
        ((192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64),
         (112, 144, 288, 32, 64, 64), (256, 160, 320, 32, 128, 128)),
        ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
    )  # fmt: skip
    x = b.lrn(b.pool(b.conv_relu(x, 64, 7, s=2, p=3), 3, 2))
    x = b.lrn(b.conv_relu(b.conv_relu(x, 64, 1), 192, 3, p=1))
    for stage in stages:
        x = b.pool(x, 3, 2)
        for n1, r3, n3, r5, n5, pooled in stage:
            branches = [
                b.conv_relu(x, n1, 1),
                b.conv_relu(b.conv_relu(x, r3, 1), n3, 3, p=1),
                b.conv_relu(b.conv_relu(x, r5, 1), n5, 5, p=2),
                b.conv_relu(b.pool(x, 3, 1, p=1), pooled, 1),
            ]
            x = b.add("Concat", branches)
    return b.dense(b.dropout(b.global_pool(x)), 1000)


def resnet50(b: Builder, x: str) -> str:
    """Version 1, as published for Caffe: the stride is on a block's first 1x1 convolution."""
    x = b.pool(b.relu(b.conv_norm(x, 64, 7, s=2)), 3, 2)
    for n, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and n > 64 else 1
            shortcut = b.conv_norm(x, 4 * n, 1, stride) if block == 0 else x
            y = b.relu(b.conv_norm(b.relu(b.conv_norm(x, n, 1, stride)), n, 3))
            x = b.relu(b.add("Eltwise", [shortcut, b.conv_norm(y, 4 * n, 1)]))
    return b.dense(b.global_pool(x), 1000)


def mobilenet(b: Builder, x: str) -> str:
    x, channels = b.relu(b.conv_norm(x, 32, 3, s=2)), 32
    plan = [
        (64, 1),
        (128, 2),
        (128, 1),
        (256, 2),
        (256, 1),
        (512, 2),
        *[(512, 1)] * 5,
        (1024, 2),
        (1024, 1),
    ]
    for n, stride in plan:
        x = b.relu(b.conv_norm(x, channels, 3, stride, g=channels))
        x, channels = b.relu(b.conv_norm(x, n, 1)), n
    return b.dense(b.global_pool(x), 1000)


def squeezenet(b: Builder, x: str) -> str:
    """Version 1.1."""
    x = b.conv_relu(x, 64, 3, s=2)
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = b.pool(x, 3, 2)
        for n in stage:
            squeezed = b.conv_relu(x, n, 1)
            x = b.add(
                "Concat", [b.conv_relu(squeezed, 4 * n, 1), b.conv_relu(squeezed, 4 * n, 3, p=1)]
            )
    return b.global_pool(b.conv_relu(b.dropout(x), 1000, 1))


@dataclass(frozen=True)
class Net:
    body: Callable[[Builder, str], str]
    image: tuple[int, ...]
    cpu_batch: int
    gpu_batch: int
    labels: tuple[int, ...] = ()  # for a net that classifies each pixel
    classifies: bool = (
        True  # else it makes an image, and trains on a Euclidean loss against its input
    )

    def prototxt(self, batch: int, train: bool) -> str:
        """Training draws uniform images afresh each step; inference takes an Input."""
        b = Builder(batch)
        shape = shape_of(batch, *self.image)
        if train:
            b.lines.append(
                f'layer {{ name: "data" type: "DummyData" top: "data" top: "label" dummy_data_param {{ {shape} '
                f'{shape_of(batch, *self.labels)} data_filler {{ type: "uniform" min: -1 max: 1 }} '
                'data_filler { type: "constant" value: 1 } } }'
            )
            if self.classifies:
                b.add("SoftmaxWithLoss", [self.body(b, "data"), "label"])
            else:
                b.add("EuclideanLoss", [self.body(b, "data"), "data"], "loss_weight: 1e-4")
                b.lines.append('layer { name: "unused" type: "Silence" bottom: "label" }')
        else:
            b.lines.append(
                f'layer {{ name: "data" type: "Input" top: "data" input_param {{ {shape} }} }}'
            )
            result = self.body(b, "data")
            if self.classifies:
                b.add("Softmax", [result])
        return "\n".join(b.lines) + "\n"


NETS = {
    "lenet": Net(lenet, (1, 28, 28), 64, 64),
    "cifar10_quick": Net(cifar10_quick, (3, 32, 32), 100, 100),
    "alexnet": Net(alexnet, (3, 227, 227), 32, 256),
    "googlenet": Net(googlenet, (3, 224, 224), 16, 128),
    "vgg16": Net(vgg16, (3, 224, 224), 4, 64),
    "resnet50": Net(resnet50, (3, 224, 224), 8, 256),
    "mobilenet": Net(mobilenet, (3, 224, 224), 16, 256),
    "squeezenet": Net(squeezenet, (3, 227, 227), 16, 256),
}
