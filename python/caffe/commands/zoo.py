"""Lists the pretrained models, or writes one as a prototxt, a caffemodel and class names.

Example:
  caffe zoo list
  caffe zoo get resnet18
"""

import argparse
import shlex

from .. import zoo
from .._caffe import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["list", "get"], help="`list` the short names, or `get` a model")
    add("model", nargs="?", help="a short name, a ResNet of timm's on the hub, or a folder of one")
    add("--output", metavar="FOLDER", help="the default is named after the model")


def run(args: argparse.Namespace) -> None:
    if args.action == "get" and args.model is None:
        raise Error("name the model to get; `caffe zoo list` shows the short names")
    if args.action == "list" and (args.model or args.output):
        raise Error("list takes no model and no --output")
    if args.action == "list":
        for name, (repository, about) in zoo.MODELS.items():
            print(f"{name:10}{repository:24}{about}")
        return
    folder = zoo.get(args.model, args.output)
    flags = [f"--model={folder / zoo.DEPLOY}", f"--weights={folder / zoo.WEIGHTS}"]
    print(f"Wrote {folder}. Try it with:\n  caffe classify {shlex.join(flags)} IMAGES")
