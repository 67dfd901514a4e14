"""Nets written as prototxt text, and the ResNets that the zoo's weights fit."""

import json
from typing import Any


class Name(str):
    """An enum's value, which is written without quotes."""

    __slots__ = ()


MAX, AVE = Name("MAX"), Name("AVE")

# For ImageNet: its mean in B, G, R order, and about 1 over its deviation.
IMAGENET = {"mean_value": [103.53, 116.28, 123.675], "scale": 0.017, "crop_size": 224}

# The blocks in each stage, and whether they are bottlenecks.
RESNETS = {
    18: ([2, 2, 2, 2], False),
    34: ([3, 4, 6, 3], False),
    50: ([3, 4, 6, 3], True),
    101: ([3, 4, 23, 3], True),
    152: ([3, 8, 36, 3], True),
}


def fields(**values: Any) -> str:
    """Fields on one line. A dict is a block, a list repeats its field, and None is left out."""
    parts = []
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                parts.append(f"{name} {{ {fields(**item)} }}")
            elif item is not None:
                parts.append(
                    f"{name}: {item if isinstance(item, Name) else json.dumps(item, ensure_ascii=False)}"
                )
    return " ".join(parts)


class Writer:
    """Adds layers to `text`. Each reads the last top unless told otherwise, and returns its own."""

    def __init__(self) -> None:
        self.text, self.top = "", "data"

    def layer(self, kind: str, name: str, bottom: Any = None, top: Any = None, **rest: Any) -> str:
        head = fields(
            name=name, type=kind, bottom=self.top if bottom is None else bottom, top=top or name
        )
        blocks = "".join(f"\n  {fields(**{key: value})}" for key, value in rest.items() if value)
        self.text += f"layer {{ {head}{blocks} }}\n"
        self.top = top if isinstance(top, str) else name
        return self.top

    def input(self, shape: list[int], transform: dict[str, Any], **rest: Any) -> None:
        """Nets ignore an Input's transform_param. It is there for classify, and for the reader."""
        param = {"shape": {"dim": shape}}
        self.layer("Input", "data", [], input_param=param, transform_param=transform, **rest)

    def in_place(self, kind: str, name: str, **rest: Any) -> str:
        return self.layer(kind, name, top=self.top, **rest)

    def relu(self) -> str:
        return self.in_place("ReLU", f"{self.top}.relu")

    def conv(
        self, name: str, outputs: int, size: int, stride: int = 1, bottom: Any = None, **rest: Any
    ) -> str:
        """Padded by half its kernel, unless `pad` is given."""
        param = {
            "num_output": outputs,
            "kernel_size": size,
            "stride": stride if stride > 1 else None,
            "pad": size // 2 or None,
            "weight_filler": {"type": "msra"},
        }
        return self.layer("Convolution", name, bottom, convolution_param=param | rest)

    def norm(self, name: str) -> str:
        self.in_place("BatchNorm", name, batch_norm_param={"moving_average_fraction": 0.9})
        return self.in_place("Scale", f"{name}.scale", scale_param={"bias_term": True})

    def pool(self, name: str, size: int, stride: int, bottom: Any = None, **rest: Any) -> str:
        param = {"pool": MAX, "kernel_size": size, "stride": stride}
        return self.layer("Pooling", name, bottom, pooling_param=param | rest)

    def average(self, name: str) -> str:
        return self.layer("Pooling", name, pooling_param={"pool": AVE, "global_pooling": True})

    def linear(self, name: str, outputs: int) -> str:
        param = {"num_output": outputs, "weight_filler": {"type": "xavier"}}
        return self.layer("InnerProduct", name, inner_product_param=param)


def resnet(net: Writer, depth: int, classes: int = 1000) -> None:
    """ResNet (He et al., 2015), with the strides and the names of torchvision and timm."""
    stages, is_bottleneck = RESNETS[depth]
    net.conv("conv1", 64, 7, 2, bias_term=False)
    net.norm("bn1")
    net.relu()
    net.pool("maxpool", 3, 2, pad=1, round_mode=Name("FLOOR"))
    for stage, blocks in enumerate(stages):
        width = 64 << stage
        for block in range(blocks):
            name, shortcut = f"layer{stage + 1}.{block}", net.top
            stride = 2 if stage > 0 and block == 0 else 1
            convs = [(width, 3, stride), (width, 3, 1)]
            if is_bottleneck:
                convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            for number, conv in enumerate(convs, 1):
                net.conv(f"{name}.conv{number}", *conv, bias_term=False)
                branch = net.norm(f"{name}.bn{number}")
                if number < len(convs):
                    net.relu()
            if block == 0 and (stage > 0 or is_bottleneck):
                net.conv(f"{name}.downsample.0", convs[-1][0], 1, stride, shortcut, bias_term=False)
                shortcut = net.norm(f"{name}.downsample.1")
            net.layer("Eltwise", name, [shortcut, branch])
            net.relu()
    net.average("pool")
    net.linear("fc", classes)
