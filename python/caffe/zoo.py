"""Pretrained models from the Hugging Face hub, written as ordinary Caffe files."""

import json
import logging
import os
import pathlib
import re
import tempfile
from typing import Any

import numpy as np

from . import models
from ._caffe import Error
from ._files import write_whole
from .net import Array, Net, Path

MODELS = {
    "resnet18": ("timm/resnet18.a1_in1k", "ImageNet's 1000 classes, 45 MiB, Apache-2.0"),
    "resnet50": ("timm/resnet50.a1_in1k", "ImageNet's 1000 classes, 98 MiB, Apache-2.0"),
}
DEPLOY, WEIGHTS, LABELS = "deploy.prototxt", "weights.caffemodel", "labels.txt"
_IMAGENET_NAMES = "microsoft/resnet-50"  # timm's own files lack them.


def _fetch(source: str, file: str) -> pathlib.Path:
    """A file of a folder, or of a repository on the hub. That shows a progress bar, and caches."""
    if os.path.isdir(source):
        if not (path := pathlib.Path(source, file)).is_file():
            raise Error(
                f"{source} has no {file}; a timm model has config.json and model.safetensors"
            )
        return path
    from huggingface_hub import hf_hub_download

    try:
        return pathlib.Path(hf_hub_download(source, file))
    except Exception as error:  # Its errors are of many kinds, which change with its version.
        reason = str(error).strip().partition("\n")[0]
        raise Error(
            f"cannot fetch {file} of {source} from the Hugging Face hub: {reason}\n"
            "Check the name and the network, or download the model and give its folder"
        ) from error


def _read_config(source: str) -> Any:
    path = _fetch(source, "config.json")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Error(f"{path} is not JSON: {error}") from None


def _class_names(source: str, config: Any, classes: int) -> list[str]:
    if names := config.get("label_names"):
        return [str(name) for name in names]
    if os.path.isdir(source) and (path := pathlib.Path(source, LABELS)).is_file():
        return path.read_text("utf-8-sig").splitlines()
    try:
        names = _read_config(_IMAGENET_NAMES)["id2label"] if classes == 1000 else {}
    except (Error, ModuleNotFoundError) as error:
        logging.getLogger(__name__).warning("The classes will have no names: %s", error)
        return []
    return [names[str(number)] for number in range(len(names))]


def _deploy_text(source: str, depth: int, classes: int, settings: Any) -> str:
    size = int(settings["input_size"][-1])
    net = models.Writer()
    transform = {
        "resize": int(size / settings["crop_pct"]),
        "crop_size": size,
        "mean_value": [round(255 * mean, 4) for mean in reversed(settings["mean"])],
        "scale": models.IMAGENET["scale"],
    }
    if settings.get("interpolation") == "bicubic":
        transform["interpolation"] = models.Name("BICUBIC")
    net.input([1, 3, size, size], transform)
    models.resnet(net, depth, classes)
    net.layer("Softmax", "prob")
    return (
        f"# Written by caffe zoo, from {json.dumps(source)}.\n"
        "# The net takes B, G, R pixels of 0 to 255 that have been through the transform_param.\n"
        f'name: "ResNet-{depth}"\n{net.text}'
    )


def _copy_weights(net: Net, path: pathlib.Path, deviations: list[float]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        stored = load_file(path)
    except (SafetensorError, TypeError) as error:
        raise Error(f"cannot read {path}: {error}; download it again") from None

    def take(key: str, shape: tuple[int, ...]) -> Array:
        if key not in stored or stored[key].shape != shape:
            raise Error(f"{path} has no {key} of shape {shape}, so it is not a plain {net.name}")
        return np.asarray(stored[key], np.float32)

    for name, blobs in net.params.items():
        keys = ["weight", "bias"]
        if net.layer_dict[name].type == "BatchNorm":
            keys, blobs[2].data = ["running_mean", "running_var"], 1
        for key, blob in zip(keys, blobs):
            blob.data = take(f"{name.removesuffix('.scale')}.{key}", blob.shape)
    # The first layer takes over each channel's deviation, and the change from RGB to BGR.
    gains = 1 / (255 * np.array(deviations) * models.IMAGENET["scale"])
    first = net.params["conv1"][0]
    first.data = (first.data * gains[:, None, None])[:, ::-1]


def get(name: Path, folder: Path | None = None) -> pathlib.Path:
    """Writes deploy.prototxt, weights.caffemodel and labels.txt, and returns their folder.

    `name` is one of MODELS, a ResNet of timm's on the hub, or a folder with such a model's files.
    """
    name = os.fspath(name)
    source = MODELS[name.lower()][0] if name.lower() in MODELS else name
    if not os.path.isdir(source) and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise Error(
            f"there is no model or folder {name!r}; choose {' or '.join(MODELS)}, "
            "or a ResNet of timm's such as timm/resnet34.a1_in1k"
        )
    config = _read_config(source)
    depths = {f"resnet{depth}": depth for depth in models.RESNETS}
    try:
        depth, classes = depths[config["architecture"]], int(config["num_classes"])
        deviations = config["pretrained_cfg"]["std"]
        text = _deploy_text(source, depth, classes, config["pretrained_cfg"])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise Error(
            f"the config.json of {source} is not that of timm's {', '.join(depths)}"
        ) from None

    target = pathlib.Path(folder or config["architecture"])
    if target.is_file():
        raise Error(f"{target} is a file; name a folder with --output")
    weights, names = _fetch(source, "model.safetensors"), _class_names(source, config, classes)
    files = {DEPLOY: text.encode()}
    if names:
        files[LABELS] = "".join(" ".join(line.split()) + "\n" for line in names).encode()
    with tempfile.TemporaryDirectory() as scratch:
        draft = pathlib.Path(scratch, DEPLOY)
        draft.write_bytes(files[DEPLOY])
        net = Net(draft, 1)
        _copy_weights(net, weights, deviations)
        net.save(draft)
        files[WEIGHTS] = draft.read_bytes()
    for file, content in files.items():
        if (target / file).exists() and (target / file).read_bytes() != content:
            raise Error(f"{target / file} is in the way; remove it, or choose another --output")
    target.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        write_whole(target / file, content)
    return target
