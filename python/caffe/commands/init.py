"""Writes a net and a solver that fine-tune a pretrained model to classify, detect or segment.

Example:
  caffe init --data=clothes --from=resnet18
"""

import argparse
import math
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from .. import _caffe, datasets, finetuning, zoo
from .._caffe import Error
from .._files import new_folder, require_room
from .._parser import positive
from .._text import printable
from ..annotations import in_parallel
from ..finetuning import layers_text
from ..models import fields
from ..proto import caffe_pb2

Images = list[tuple[bytes, int]]  # Each path, from the data's folder, and label.
NET, SOLVER, TRAIN_LIST, TEST_LIST = "train_val.prototxt", "solver.prototxt", "train.txt", "val.txt"
_AFTER_HEAD = "Softmax", "Flatten", "Pooling", "ReLU"
MIRROR_NOTE = (
    "# Remove `mirror: true` if left and right matter to your classes, as they do for text.\n"
)
SCORING: dict[str, dict[str, Any]] = {
    "classify": {"keep_best": "accuracy"},
    "detect": {"keep_best": "mAP", "eval_type": "detection", "ap_version": "MaxIntegral"},
    "segment": {"keep_best": "mIoU", "eval_type": "segmentation"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        required=True,
        metavar="FOLDER",
        help="class folders, or pictures with boxes or masks",
    )
    add("--task", choices=datasets.TASKS, help="the default is what the folder has labels for")
    add(
        "--from",
        dest="model",
        default="resnet18",
        help=f"a model of the zoo, or a folder with {zoo.DEPLOY} and {zoo.WEIGHTS}",
    )
    add("--output", default="finetune", metavar="FOLDER", help="the default is finetune")
    add("--size", type=positive, metavar="N", help="the side of the net's input")
    add("--epochs", type=positive, metavar="N", default=10, help="the default is 10")
    add(
        "--batch_size",
        type=positive,
        metavar="N",
        help="the default is 32 to classify, and else 16",
    )
    add("--validation", type=float, default=0.1, help="the share held out if there is no val/")
    add("--seed", type=positive, metavar="N", default=1, help="decides the split and the training")


def _find_images(data: Path, share: float, seed: int) -> tuple[list[bytes], Images, Images]:
    """The names of the classes, and the images to train and to test on."""
    parts = {path.name.lower(): path for path in data.iterdir() if path.is_dir()}
    train = parts.get("train", data)
    if not any(path.is_dir() for path in train.iterdir()):
        train = data  # A class of trains.
    test = datasets.validation_folder(data) if train != data else None

    def read(folder: Path, share: float | None) -> tuple[list[bytes], list[Images]]:
        names, *lists = _caffe.read_class_folders(os.fspath(folder), share, seed)
        prefix = os.fsencode(folder.name + "/") if folder != data else b""
        return names, [[(prefix + path, label) for path, label in part] for part in lists]

    classes, (images, held_out) = read(train, None if test else share)
    if len(classes) < 2:
        raise Error(f"{train} has one class folder; telling classes apart takes two or more")
    if test:
        names, (held_out, _) = read(test, None)
        numbers = {name: number for number, name in enumerate(classes)}
        if unknown := [os.fsdecode(name) for name in names if name not in numbers]:
            raise Error(f"{test} has the class {unknown[0]!r}, which {train} lacks")
        held_out = [(path, numbers[names[label]]) for path, label in held_out]
    return classes, _readable(data, images), _readable(data, held_out)


def _readable(data: Path, images: Images) -> Images:
    """Leaves out, with a warning, what would stop the training hours in."""

    def check(image: tuple[bytes, int]) -> bool:
        path = os.fsencode(data) + b"/" + image[0]
        if path.decode(errors="replace").encode() == path and len(path.splitlines()) == 1:
            return _caffe.image_size(path.decode()) is not None
        print(f"Leaving out {path!r}, as a list cannot hold its name", file=sys.stderr)
        return False

    kept = [image for image, good in zip(images, in_parallel(check, images)) if good]
    if not kept:
        raise Error(f"none of the images of {data} to train or to test on could be read")
    return kept


def _take_bgr(net: Any) -> None:
    """ImageData gives B, G, R, so the net turns the channels round itself."""
    first, *body = net.layer
    first.ClearField("data_param")
    for values in first.transform_param.mean_value, first.transform_param.std_value:
        values.reverse()
    data, rgb, planes = first.top[0], f"{first.top[0]}/rgb", [f"{first.top[0]}/{c}" for c in "bgr"]
    for layer in body:
        for wires in layer.bottom, layer.top:
            wires[:] = [rgb if name == data else name for name in wires]
    layer = caffe_pb2.LayerParameter
    net.layer.insert(1, layer(name=f"{data}/planes", type="Slice", bottom=[data], top=planes))
    net.layer.insert(2, layer(name=rgb, type="Concat", bottom=planes[::-1], top=[rgb]))


def _adapt(path: Path, classes: int, size: int | None) -> Any:
    """The pretrained net with a new last layer, which a new name keeps from the old weights."""
    try:
        net = text_format.Parse(path.read_text("utf-8-sig", "replace"), caffe_pb2.NetParameter())
        first, last = net.layer[0], net.layer[-1]
        shape = first.input_param.shape[0].dim
        *_, head = (layer for layer in net.layer if layer.type not in _AFTER_HEAD)
    except (text_format.ParseError, ValueError, IndexError) as error:
        raise Error(f"{path} is not a classifier with an Input layer ({error})") from None
    if (first.type, len(shape)) != ("Input", 4) or not first.HasField("transform_param"):
        raise Error(
            f"{path} must start with an Input of images that has a transform_param; "
            "caffe import writes one if it is given --imagenet or --mean"
        )
    if head.type not in ("InnerProduct", "Convolution") or not last.top:
        raise Error(f"{path} must get its scores from InnerProduct or Convolution, not {head.type}")
    if last.type != "Softmax":
        net.layer.add(name="prob", type="Softmax", bottom=last.top[:1], top=["prob"])
    transform, size = first.transform_param, size or shape[2]
    transform.resize = round(size * max(transform.resize / shape[2], 1))
    transform.crop_size = shape[2] = shape[3] = size
    head.name += "_new"
    head.ClearField("param")
    block = head.inner_product_param if head.type == "InnerProduct" else head.convolution_param
    block.num_output = classes
    block.weight_filler.CopyFrom(caffe_pb2.FillerParameter(type="gaussian", std=0.01))
    if first.data_param.rgb and shape[1] == 3:
        _take_bgr(net)
    is_normalized = any(layer.type == "BatchNorm" for layer in net.layer)
    for layer in net.layer:
        # Without BatchNorm, the pretrained filters need a lower rate.
        is_pretrained = layer.type == "Convolution" and layer.name != head.name
        if is_pretrained and not is_normalized and not layer.param:
            count = 1 + layer.convolution_param.bias_term
            layer.param.extend([caffe_pb2.ParamSpec(lr_mult=0.1)] * count)
        if layer.type == "Scale" and layer.scale_param.bias_term and not layer.param:
            layer.param.extend([caffe_pb2.ParamSpec(decay_mult=0)] * 2)
    return net


def _training_text(net: Any, data: Path, output: Path, batches: tuple[int, int]) -> str:
    first, *body, _ = net.layer
    tops, ends = [first.top[0], "label"], [body[-1].top[0], "label"]
    readers = []
    for phase, (images, batch) in enumerate(zip((TRAIN_LIST, TEST_LIST), batches)):
        layer = caffe_pb2.LayerParameter(name="data", type="ImageData", top=tops)
        layer.include.add(phase=phase)
        layer.transform_param.CopyFrom(first.transform_param)
        param = layer.image_data_param
        param.source, param.root_folder = str(output / images), f"{data}/"
        param.batch_size, param.is_color = batch, first.input_param.shape[0].dim[1] != 1
        readers.append(layer)
    readers[0].image_data_param.shuffle = readers[0].transform_param.mirror = True
    readers[0].transform_param.random_resized_crop.min_area = 0.5
    readers[0].transform_param.ClearField("resize")
    loss = caffe_pb2.LayerParameter(name="loss", type="SoftmaxWithLoss", bottom=ends, top=["loss"])
    score = caffe_pb2.LayerParameter(
        name="accuracy", type="Accuracy", bottom=ends, top=["accuracy"]
    )
    return layers_text([*readers, *body, loss, score])


def _solver_text(
    output: Path, epoch: int, test_iter: int, task: str, args: argparse.Namespace
) -> str:
    interval = max(epoch, 10)
    iterations = math.ceil(args.epochs * epoch / interval) * interval
    solver = caffe_pb2.SolverParameter(
        net=str(output / NET),
        weights=[str(output / "pretrained.caffemodel")],
        type="AdamW",
        base_lr=0.001,
        weight_decay=0.01,
        lr_policy="cosine",
        warmup_iter=min(iterations // 10, 500),
        max_iter=iterations,
        display=10,
        average_loss=10,
        test_iter=[test_iter],
        test_interval=interval,
        test_initialization=False,
        **SCORING[task],
        snapshot=5000,
        snapshot_prefix=str(output / "model"),
        random_seed=args.seed,
    )
    text = text_format.MessageToString(solver, as_utf8=True)
    return f"# An epoch is {epoch} iterations.\n{text}"


def _list_bytes(images: Images) -> bytes:
    return b"".join(b"./%s %d\n" % image for image in images)


def run(args: argparse.Namespace) -> None:
    data, output = (Path(os.path.abspath(path)) for path in (args.data, args.output))
    require_room(Path(args.output))
    if "," in str(output):
        raise Error(f"a solver cannot name weights in {output}, as commas separate them; rename it")
    if data in output.parents and not (data / "train").is_dir():
        raise Error(f"{output} would look like one more class; choose an --output outside {data}")
    if labelled := datasets.read(data, args.task):
        classes = [os.fsencode(name) for name in labelled.names]
        parts = finetuning.split(labelled, args.validation, args.seed)
        to_train, to_test = map(len, parts)
    else:
        classes, train, test = _find_images(data, args.validation, args.seed)
        to_train, to_test = len(train), len(test)
    task = labelled.task if labelled else "classify"
    batch = min(args.batch_size or (16 if labelled else 32), to_train)
    # A test should see each image once, as nearly as whole batches allow.
    test_batch = min(range(batch, batch // 2, -1), key=lambda size: -to_test % size)
    test_batch = min(test_batch, to_test) if to_test > batch else to_test
    test_iter, epoch = math.ceil(to_test / test_batch), math.ceil(to_train / batch)

    with new_folder(output) as draft, tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        source = Path(args.model)
        if not (source / zoo.DEPLOY).is_file():
            source = zoo.get(args.model, Path(scratch, "zoo"))
        elif not (source / zoo.WEIGHTS).is_file():
            raise Error(
                f"--from={source} has no {zoo.WEIGHTS}; copy the weights there by that name"
            )
        net = _adapt(source / zoo.DEPLOY, len(classes), args.size)
        title, batches = f"{fields(name=net.name)}\n", (batch, test_batch)
        if labelled:
            size = args.size or finetuning.usual_size(labelled)
            job = finetuning.Job(labelled, parts, batches, size, draft, output)
            training, deployed = job.nets(net, source / zoo.DEPLOY)
        else:
            training, deployed = _training_text(net, data, output, batches), layers_text(net.layer)
            (draft / TRAIN_LIST).write_bytes(_list_bytes(train))
            (draft / TEST_LIST).write_bytes(_list_bytes(test))
        files = {
            NET: os.fsencode(MIRROR_NOTE + title + training),
            SOLVER: _solver_text(output, epoch, test_iter, task, args).encode(),
            zoo.DEPLOY: os.fsencode(title + deployed),
            zoo.LABELS: "".join(printable(os.fsdecode(name)) + "\n" for name in classes).encode(),
            "pretrained.caffemodel": (source / zoo.WEIGHTS).read_bytes(),
        }
        for name, content in files.items():
            (draft / name).write_bytes(content)

    def flag(name: str, file: str) -> str:
        return f"--{name}={shlex.quote(os.path.join(args.output, file))}"

    model = f"{flag('model', zoo.DEPLOY)} {flag('weights', 'model_best.caffemodel')}"
    print(
        f"Wrote {args.output}: {len(classes)} classes{f' to {task}' if labelled else ''}, "
        f"{to_train} images to train on and {to_test} to test on. "
        f"It starts from {'the folder' if source == Path(args.model) else 'the zoo model'} {args.model}.\n"
        "Next, with --gpu=0 if you have one:\n"
        f"  caffe train {flag('solver', SOLVER)} {flag('metrics', 'metrics.csv')}\n"
        f"  caffe classify {model} IMAGES\n"
        f"  caffe evaluate {model} LABELLED_FOLDER"
    )
