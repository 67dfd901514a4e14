"""Imports the nets that bench/architectures.py wrote, and compares their outputs with PyTorch's.

    PYTHONPATH=build/python python3 bench/imports.py FOLDER [NAME...]

With --caffe_1_0=PYTHON, that of the original Caffe, it imports them with --strict and runs them
there. With --time it times them on the CPU beside ONNX Runtime and OpenVINO.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from zoo import THREADS, Inputs, Pass, apart, check_all, milliseconds, runtime

import caffe
from caffe.importer import Imported, check, from_onnx, load

IN_CAFFE_1_0 = """
import sys, caffe, numpy as np
net = caffe.Net("deploy.prototxt", "weights.caffemodel", caffe.TEST)
np.save("y", *net.forward(**np.load(sys.argv[1])).values())
"""


def imported(folder: Path, strict: bool = False) -> Imported:
    shapes = {name: x.shape for name, x in np.load(folder / "inputs.npz").items()}
    return from_onnx(load(folder / "net.onnx"), shapes, strict)


def verdict(folder: Path, y: np.ndarray) -> str:
    error = check.error_of({"y": y}, {"y": np.load(folder / "output.npy")})
    assert error <= 1e-4, f"off by {error:.1e}"
    return f"within {error:.0e}"


def in_doppio(folder: Path, gpu: bool) -> str:
    if gpu:
        caffe.set_mode_gpu()
        caffe.set_precision("fp32")
    result = imported(folder)
    net = result.net()
    (y,) = check.run(net, dict(np.load(folder / "inputs.npz"))).values()
    free = ["batch"] * check.has_free_batch(net, result.inputs) + ["size"] * result.has_free_size
    return f"{verdict(folder, y)}, in {len(result.layers)} layers; free: {', '.join(free)}"


def in_caffe_1_0(folder: Path, python: Path) -> str:
    result = imported(folder, strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "deploy.prototxt").write_text(result.text())
        result.net().save(Path(scratch, "weights.caffemodel"))
        command = [str(python), "-c", IN_CAFFE_1_0, str(folder.resolve() / "inputs.npz")]
        subprocess.run(command, cwd=scratch, env={"GLOG_minloglevel": "2"}, check=True)
        return verdict(folder, np.load(Path(scratch, "y.npy")))


def doppio(folder: Path, inputs: Inputs) -> Pass:
    net = imported(folder).net()
    return lambda: net.forward(**inputs)


def open_vino(folder: Path, inputs: Inputs) -> Pass:
    import openvino

    core = openvino.Core()
    model = core.read_model(folder / "net.onnx")
    model.reshape({name: list(x.shape) for name, x in inputs.items()})
    settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)


def time_all(folders: list[Path], seconds: float) -> None:
    print("| Net | ONNX Runtime | OpenVINO | Doppio | Lead |\n| --- | ---: | ---: | ---: | ---: |")
    leads = []
    for folder in folders:
        times = [apart(milliseconds, x, folder, seconds) for x in (runtime, open_vino, doppio)]
        leads.append(min(times[:2]) / times[2])
        cells = " | ".join(f"{ms:.3g}" for ms in times)
        print(f"| {folder.name} | {cells} | {leads[-1]:.2f}x |", flush=True)
    print(f"| Geometric mean | | | | **{statistics.geometric_mean(leads):.2f}x** |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the default is all")
    parser.add_argument("--gpu", action="store_true", help="compare on the GPU, in fp32")
    parser.add_argument("--caffe_1_0", type=Path)
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each net and runtime")
    args = parser.parse_args()
    caffe.init_log(2)
    folders = [args.folder / name for name in args.names] or sorted(args.folder.iterdir())
    if args.time:
        return time_all(folders, args.seconds)
    compare = (in_caffe_1_0, args.caffe_1_0) if args.caffe_1_0 else (in_doppio, args.gpu)
    nets = {folder.name: folder for folder in folders}
    sys.exit(not check_all(nets, compare[0], lambda _: compare[1]))


if __name__ == "__main__":
    main()
