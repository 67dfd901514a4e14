"""The nets and the data's files with which `caffe init` trains a detector or a segmenter."""

import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format, text_format
from PIL import Image

from . import _caffe, annotations, heads
from ._caffe import Error
from .datasets import IGNORED, Dataset, Sample
from .models import Name, Writer, fields
from .net import Net
from .proto import caffe_pb2

TRAIN, TEST = ({"phase": Name(phase)} for phase in ("TRAIN", "TEST"))


def layers_text(layers: Any) -> str:
    lines = (text_format.MessageToString(one, as_one_line=True, as_utf8=True) for one in layers)
    return "".join(f"layer {{ {line} }}\n" for line in lines)


def split(data: Dataset, share: float, seed: int) -> tuple[list[Sample], list[Sample]]:
    """The samples to train and to test on."""
    train, test = data.part("train"), data.part("val")
    if not train:
        train, test = test or data.samples, []
    if test:
        return train, test
    if not 0 < share < 1 or len(train) < 2:
        raise Error(
            "holding some pictures out takes two or more, and a --validation between 0 and 1"
        )
    random.Random(seed).shuffle(train := [*train])
    count = min(max(round(share * len(train)), 1), len(train) - 1)
    return train[count:], train[:count]


def usual_size(data: Dataset) -> int:
    """320, or less if the pictures are smaller."""
    longer = np.median([max(sample.size) for sample in data.samples])
    return int(np.clip(np.ceil(longer / 32) * 32, 64, 320))


@dataclass
class Job:
    data: Dataset
    parts: tuple[list[Sample], list[Sample]]
    batches: tuple[int, int]
    size: int
    draft: Path  # Where the files are written,
    output: Path  # and where they will be.

    def _backbone(self, net: Any, file: Path, levels: int) -> tuple[str, list[str]]:
        """The layers before the classifier's own, and their last blob of each of the least sizes."""
        renamed = {net.layer[0].top[0]: "data", "data": net.layer[0].top[0]}
        for layer in net.layer:
            for wires in layer.bottom, layer.top:
                wires[:] = [renamed.get(name, name) for name in wires]
        (adapted := self.draft / file.name).write_text(layers_text(net.layer), "utf-8")
        loaded, last = Net(adapted, caffe_pb2.TEST), {}
        for index, layer in enumerate(net.layer[1:], 1):
            shape = loaded.blobs[layer.top[0]].shape if layer.top else ()
            if len(shape) == 4 and shape[2] == shape[3] > 1:
                last[shape[2]] = index
        if not last:
            raise Error(f"{file} has no layers that give maps of features; choose another --from")
        ends = [last[side] for side in sorted(last)[:levels]][::-1]
        return layers_text(net.layer[1 : max(ends) + 1]), [net.layer[i].top[0] for i in ends]

    def nets(self, net: Any, file: Path) -> tuple[str, str]:
        """Writes the data's files. Returns the layers for training, and those for predictions."""
        first, detects = net.layer[0], self.data.task == "detect"
        settings = json_format.MessageToDict(
            first.transform_param, preserving_proto_field_name=True
        )
        colors = {x: settings[x] for x in settings if x in ("mean_value", "scale", "std_value")}
        if "mean_file" in settings:
            raise Error(f"{file} has a mean_file, which suits one size only; give it mean_value")
        channels = first.input_param.shape[0].dim[1]
        colors["force_gray" if channels == 1 else "force_color"] = True
        body, readers, deploy = Writer(), Writer(), Writer()
        body.text, maps = self._backbone(net, file, 3 if detects else 4)
        deploy.input([1, channels, self.size, self.size], colors)
        ends = self._detector if detects else self._segmenter
        training, predicting = ends(body, maps, readers, colors)
        return readers.text + body.text + training.text, deploy.text + body.text + predicting.text

    def _detector(
        self, body: Writer, maps: list[str], readers: Writer, colors: dict[str, Any]
    ) -> tuple[Writer, Writer]:
        classes = len(self.data.names)
        items = (fields(item={"name": x, "label": i}) for i, x in enumerate(self.data.names))
        (self.draft / "labelmap.prototxt").write_bytes(os.fsencode("\n".join(items) + "\n"))
        augmentation, samplers = heads.ssd_augmentation()
        colors = colors | {"resize_param": {"height": self.size, "width": self.size}}
        for phase, name, samples, batch in zip(
            (TRAIN, TEST), ("train", "val"), self.parts, self.batches
        ):
            _caffe.write_database("lmdb", str(self.draft / f"{name}_lmdb"), self._records(samples))
            trains = phase is TRAIN
            source = {"source": str(self.output / f"{name}_lmdb"), "backend": Name("LMDB")}
            readers.layer(
                "AnnotatedData",
                "data",
                [],
                ["data", "label"],
                include=phase,
                data_param=source | {"batch_size": batch, "shuffle": trains or None},
                transform_param=colors | ({"mirror": True} | augmentation if trains else {}),
                annotated_data_param={
                    "label_map_file": str(self.output / "labelmap.prototxt"),
                    "batch_sampler": samplers if trains else None,
                },
            )
        boxes = np.array([box.sides for sample in self.data.samples for box in sample.boxes])
        if len(boxes) == 0:
            raise Error("the pictures have no boxes to learn from")
        sides = np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)) * self.size
        small, large = np.percentile(sides, [5, 95]) * [0.7, 1.4]  # The augmentation zooms.
        heads.detector(body, maps, classes, (max(small, 4), max(large, 8)))

        training, predicting = Writer(), Writer()
        param = {"num_classes": classes, "code_type": Name("CENTER_SIZE")}
        bottoms = ["offsets", "scores", "priors", "label"]
        training.layer("MultiBoxLoss", "loss", bottoms, include=TRAIN, multibox_loss_param=param)
        heads.detections(training, classes, include=TEST)
        param = {"num_classes": classes, "evaluate_difficult_gt": False}
        bottoms = [training.top, "label"]
        training.layer(
            "DetectionEvaluate", "mAP", bottoms, include=TEST, detection_evaluate_param=param
        )
        heads.detections(predicting, classes)
        return training, predicting

    def _records(self, samples: list[Sample]) -> Iterator[tuple[bytes, bytes]]:
        labels = {name: label for label, name in enumerate(self.data.names)}
        for number, sample in enumerate(samples):
            datum = caffe_pb2.Datum(data=sample.image.read_bytes(), encoded=True)
            record = annotations.annotated_datum(datum, [(labels[x.name], x) for x in sample.boxes])
            yield annotations.record_key(number, sample.image.name), record

    def _segmenter(
        self, body: Writer, maps: list[str], readers: Writer, colors: dict[str, Any]
    ) -> tuple[Writer, Writer]:
        # The crops have about the shape of the pictures, which tests and predictions stretch.
        aspect = float(np.median([x.size[1] / x.size[0] for x in self.data.samples]))
        crop = {
            "min_area": 0.5,
            "min_aspect": round(0.75 * aspect, 3),
            "max_aspect": round(1.33 * aspect, 3),
        }
        augmentation = {"random_resized_crop": crop, "crop_size": self.size, "mirror": True}
        stretch = {"new_height": self.size, "new_width": self.size}
        for phase, name, samples, batch in zip(
            (TRAIN, TEST), ("train", "val"), self.parts, self.batches
        ):
            lines = (self._line(x, f"{name}_masks/{i}.png") for i, x in enumerate(samples))
            (self.draft / f"{name}.txt").write_bytes(b"".join(lines))
            source = {
                "source": str(self.output / f"{name}.txt"),
                "batch_size": batch,
                "is_color": "force_color" in colors,
            }
            readers.layer(
                "ImagePairData",
                "data",
                [],
                ["data", "label"],
                include=phase,
                image_data_param=source | ({"shuffle": True} if phase is TRAIN else stretch),
                transform_param=colors | (augmentation if phase is TRAIN else {}),
            )
        heads.segmenter(body, maps, len(self.data.names))
        training, predicting = Writer(), Writer()
        ends, ignoring = ["scores", "label"], {"ignore_label": IGNORED}
        training.layer("SoftmaxWithLoss", "loss", ends, loss_param=ignoring)
        training.layer("SegmentationEvaluate", "mIoU", ends, include=TEST, accuracy_param=ignoring)
        predicting.layer("Softmax", "prob", "scores")
        return training, predicting

    def _line(self, sample: Sample, copy: str) -> bytes:
        """A mask of 0 and 255 is copied as one of 0 and 1."""
        if set("\t\n\r") & set(f"{sample.image}{sample.source}"):
            raise Error(f"a list cannot hold the name {str(sample.image)!r}; rename the file")
        mask = sample.source
        if self.data.is_binary:
            (self.draft / copy).parent.mkdir(exist_ok=True)
            Image.fromarray(self.data.mask(sample).astype(np.uint8)).save(self.draft / copy)
            mask = self.output / copy
        return os.fsencode(f"{sample.image}\t{mask}\n")
