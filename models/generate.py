"""Writes the train, deploy and solver files of every model here but LeNet.

PYTHONPATH=build/python python3 models/generate.py [FOLDER]
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from caffe.models import AVE, IMAGENET, Name, Writer, fields, resnet


def conv_relu(net: Writer, *arguments: Any, **rest: Any) -> str:
    net.conv(*arguments, **rest)
    return net.relu()


def dropout(net: Writer, ratio: float) -> None:
    net.in_place("Dropout", f"{net.top}.drop", dropout_param={"dropout_ratio": ratio})


def lrn(net: Writer, name: str) -> None:
    net.layer("LRN", name, lrn_param={"local_size": 5, "alpha": 0.0001, "beta": 0.75})


def three_linear_layers(net: Writer) -> None:
    for name in ("fc6", "fc7"):
        net.linear(name, 4096)
        net.relu()
        dropout(net, 0.5)
    net.linear("fc8", 1000)


def cifar10_quick(net: Writer) -> None:
    """Krizhevsky's quick net for CIFAR-10."""
    for number, outputs in enumerate((32, 32, 64), 1):
        conv_relu(net, f"conv{number}", outputs, 5)
        net.pool(f"pool{number}", 3, 2, **({"pool": AVE} if number > 1 else {}))
    net.linear("ip1", 64)
    net.linear("ip2", 10)


def alexnet(net: Writer) -> None:
    """AlexNet (Krizhevsky et al., 2012)."""
    conv_relu(net, "conv1", 96, 11, 4, pad=None)
    lrn(net, "norm1")
    net.pool("pool1", 3, 2)
    conv_relu(net, "conv2", 256, 5, group=2)
    lrn(net, "norm2")
    net.pool("pool2", 3, 2)
    conv_relu(net, "conv3", 384, 3)
    conv_relu(net, "conv4", 384, 3, group=2)
    conv_relu(net, "conv5", 256, 3, group=2)
    net.pool("pool5", 3, 2)
    three_linear_layers(net)


def vgg16(net: Writer) -> None:
    """VGG-16 (Simonyan and Zisserman, 2014)."""
    for stage, (outputs, count) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for number in range(1, count + 1):
            conv_relu(net, f"conv{stage}_{number}", outputs, 3)
        net.pool(f"pool{stage}", 2, 2)
    three_linear_layers(net)


def googlenet(net: Writer) -> None:
    """GoogLeNet (Szegedy et al., 2014), without its auxiliary classifiers."""
    conv_relu(net, "conv1/7x7_s2", 64, 7, 2)
    net.pool("pool1/3x3_s2", 3, 2)
    lrn(net, "pool1/norm1")
    conv_relu(net, "conv2/3x3_reduce", 64, 1)
    conv_relu(net, "conv2/3x3", 192, 3)
    lrn(net, "conv2/norm2")
    modules = {  # The outputs of 1x1, of 3x3 and 5x5 each after its reduction, and of the pooling.
        "3a": (64, 96, 128, 16, 32, 32),
        "3b": (128, 128, 192, 32, 96, 64),
        "4a": (192, 96, 208, 16, 48, 64),
        "4b": (160, 112, 224, 24, 64, 64),
        "4c": (128, 128, 256, 24, 64, 64),
        "4d": (112, 144, 288, 32, 64, 64),
        "4e": (256, 160, 320, 32, 128, 128),
        "5a": (256, 160, 320, 32, 128, 128),
        "5b": (384, 192, 384, 48, 128, 128),
    }
    for module, outputs in modules.items():
        if module.endswith("a"):
            net.pool(f"pool{int(module[0]) - 1}/3x3_s2", 3, 2)
        name, bottom = f"inception_{module}", net.top
        branches = [conv_relu(net, f"{name}/1x1", outputs[0], 1)]
        for size, at in ((3, 1), (5, 3)):
            conv_relu(net, f"{name}/{size}x{size}_reduce", outputs[at], 1, bottom=bottom)
            branches.append(conv_relu(net, f"{name}/{size}x{size}", outputs[at + 1], size))
        net.pool(f"{name}/pool", 3, 1, bottom, pad=1)
        branches.append(conv_relu(net, f"{name}/pool_proj", outputs[5], 1))
        net.layer("Concat", f"{name}/output", branches)
    net.average("pool5/7x7_s1")
    dropout(net, 0.4)
    net.linear("loss3/classifier", 1000)


def mobilenet(net: Writer) -> None:
    """MobileNet (Howard et al., 2017)."""

    def unit(name: str, *arguments: int, **rest: Any) -> None:
        net.conv(name, *arguments, bias_term=False, **rest)
        net.norm(f"{name}/bn")
        net.relu()

    unit("conv1", 32, 3, 2)
    widths = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]
    for number, (inputs, outputs) in enumerate(pairwise(widths), 2):
        unit(f"conv{number}/dw", inputs, 3, 2 if outputs > inputs > 32 else 1, group=inputs)
        unit(f"conv{number}/sep", outputs, 1)
    net.average("pool")
    net.linear("fc", 1000)


def squeezenet(net: Writer) -> None:
    """SqueezeNet 1.1 (Iandola et al., 2016)."""
    conv_relu(net, "conv1", 64, 3, 2, pad=None)
    for number in range(2, 10):
        if number in (2, 4, 6):
            net.pool(f"pool{number - 1}", 3, 2)
        name, width = f"fire{number}", number // 2 * 16
        squeezed = conv_relu(net, f"{name}/squeeze1x1", width, 1)
        halves = [
            conv_relu(net, f"{name}/expand{k}x{k}", 4 * width, k, 1, squeezed) for k in (1, 3)
        ]
        net.layer("Concat", f"{name}/concat", halves)
    dropout(net, 0.5)
    conv_relu(net, "conv10", 1000, 1, weight_filler={"type": "gaussian", "std": 0.01})
    net.average("pool10")


@dataclass
class Data:
    source: str  # With {} for "train" or "test".
    images: int
    test_images: int
    size: int
    transform: dict[str, Any]
    training: dict[str, Any] = field(default_factory=dict)
    testing: dict[str, Any] = field(default_factory=dict)
    records: dict[str, Any] = field(default_factory=dict)


def imagenet(size: int) -> Data:
    augment = {"mirror": True, "random_resized_crop": {"min_area": 0.08}}
    transform = IMAGENET | {"crop_size": size, "force_color": True}
    source = "data/imagenet/{}_lmdb"
    return Data(source, 1281167, 50000, size, transform, augment, {"resize": 256})


CIFAR10 = Data(
    "data/cifar10/cifar10_{}_lmdb",
    50000,
    10000,
    32,
    {"mean_value": [125, 123, 114], "scale": 0.016, "crop_size": 32},
    {"mirror": True, "pad": 4},
    records={"rgb": True},
)

# The layers, data, batch size, epochs, rate and weight decay.
MODELS: dict[str, tuple[Callable[[Writer], None], Data, int, int, float, float]] = {
    "cifar10_quick": (cifar10_quick, CIFAR10, 100, 30, 0.01, 0.004),
    "alexnet": (alexnet, imagenet(227), 256, 90, 0.01, 0.0005),
    "googlenet": (googlenet, imagenet(224), 128, 90, 0.02, 0.0002),
    "vgg16": (vgg16, imagenet(224), 64, 74, 0.005, 0.0005),
    "resnet18": (partial(resnet, depth=18), imagenet(224), 256, 90, 0.1, 0.0001),
    "resnet50": (partial(resnet, depth=50), imagenet(224), 128, 90, 0.05, 0.0001),
    "mobilenet": (mobilenet, imagenet(224), 128, 120, 0.05, 0.00004),
    "squeezenet": (squeezenet, imagenet(227), 256, 70, 0.02, 0.0002),
}
TEST_BATCH = 50


def write(name: str, folder: Path) -> None:
    layers, data, batch, epochs, rate, decay = MODELS[name]
    deploy, train = Writer(), Writer()
    shape = [1, 3, data.size, data.size]
    deploy.input(shape, data.transform | data.testing, data_param=data.records or None)
    layers(deploy)
    deploy.layer("Softmax", "prob")

    for phase, size, extra in (("train", batch, data.training), ("test", TEST_BATCH, data.testing)):
        source = {"source": data.source.format(phase), "backend": Name("LMDB"), "batch_size": size}
        train.layer(
            "Data",
            "data",
            [],
            ["data", "label"],
            include={"phase": Name(phase.upper())},
            transform_param=data.transform | extra,
            data_param=source | data.records | {"shuffle": phase == "train" or None},
        )
    layers(train)
    scores = [train.top, "label"]
    train.layer("Accuracy", "accuracy", scores, include={"phase": Name("TEST")})
    train.layer("SoftmaxWithLoss", "loss", scores)

    epoch = data.images // batch
    solver = {
        "net": f"models/{name}/train_test.prototxt",
        "max_iter": epochs * epoch,
        "test_iter": data.test_images // TEST_BATCH,
        "test_interval": epoch,
        "test_initialization": False,
        "display": 100,
        "average_loss": 100,
        "base_lr": rate,
        "lr_policy": "cosine",
        "warmup_iter": epoch // 2,
        "momentum": 0.9,
        "weight_decay": decay,
        "snapshot": 10 * epoch,
        "snapshot_prefix": f"models/{name}/{name}",
    }
    about = getattr(layers, "func", layers).__doc__
    head = f'# {about}\n# Written by models/generate.py.\nname: "{name}"\n'
    settings = "".join(f"{fields(**{key: value})}\n" for key, value in solver.items())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "deploy.prototxt").write_text(head + deploy.text)
    (folder / "train_test.prototxt").write_text(head + train.text)
    (folder / "solver.prototxt").write_text(f"# {epochs} epochs of {epoch} batches.\n{settings}")


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for model in MODELS:
        write(model, root / model)
