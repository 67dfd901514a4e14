"""Lists the pretrained models, or writes one as a prototxt, a caffemodel and class names."""

import argparse
import shlex

from .. import zoo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="show the models that have a short name")
    get = actions.add_parser("get", help="fetch a model and convert it")
    get.add_argument(
        "model", help="a short name, a ResNet of timm's on the hub, or a folder that holds one"
    )
    get.add_argument("--output", metavar="FOLDER", help="the default is named after the model")


def run(args: argparse.Namespace) -> None:
    if args.action == "list":
        for name, (repository, about) in zoo.MODELS.items():
            print(f"{name:10}{repository:24}{about}")
        return
    folder = zoo.get(args.model, args.output)
    flags = [f"--model={folder / zoo.DEPLOY}", f"--weights={folder / zoo.WEIGHTS}"]
    print(f"Wrote {folder}. Try it with:\n  caffe classify {shlex.join(flags)} IMAGES")
