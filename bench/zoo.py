"""Times CPU inference on the suite of published models, beside OpenCV's dnn and ONNX Runtime.

    PYTHONPATH=build/python python3 bench/zoo.py ZOO_FOLDER [MODEL...]

With --check it times nothing, but exports each net as it is, losses included, and requires that
onnx's checker accepts it and that ONNX Runtime gives Doppio's outputs.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import caffe
from caffe.export import to_onnx

Inputs = dict[str, Any]
Pass = Callable[[], object]
THREADS = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))


def session_of(model: bytes | Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load(model: Any, files: Path) -> tuple[caffe.Net, Inputs]:
    """With the suite's weights and inputs."""
    net = importlib.import_module("check").load(model, files, False)
    return net, {name: net.blobs[name].data.copy() for name in net.inputs}


def check_export(model: Any, files: Path) -> str:
    net, inputs = load(model, files)
    exported = to_onnx(net).SerializeToString()
    onnx.checker.check_model(exported, full_check=True)
    session = session_of(exported)
    del exported
    ours, worst = net.forward(), 0.0
    for output, theirs in zip(session.get_outputs(), session.run(None, inputs)):
        wanted = ours[output.name]
        assert theirs.shape == wanted.shape, f"{output.name} is {theirs.shape}, not {wanted.shape}"
        if output.name in model.get("detections", {}):  # Rows of nearly equal score may swap.
            errors = np.abs(theirs[0, 0, :, None] - wanted[0, 0]).max(axis=2).min(axis=0)
        else:
            errors = np.abs(theirs - wanted) / (np.abs(wanted) + np.sqrt(np.mean(wanted**2)) + 1e-9)
        assert errors.max() <= 1e-3, f"{output.name} is off by {errors.max():.2g}"
        worst = max(worst, errors.max())
    return f"within {worst:.0e}"


def deployed(folder: Path, inputs: Inputs) -> caffe.Net:
    """For inference: in TEST, and without losses."""
    net = caffe.deploy(folder / "net.prototxt", stages=["test-on-test"], drop_losses=True)
    net.copy_from(folder / "net.caffemodel")
    for name in net.inputs:
        net.blobs[name].reshape(*inputs[name].shape)
    return net


def prepare(model: Any, files: Path, folder: Path) -> None:
    """Writes the files from which all three runtimes start."""
    folder.mkdir(parents=True, exist_ok=True)
    text = (files / model["net"]).read_bytes()
    for pattern, replacement in model.get("edits", []):
        text = re.sub(pattern.encode(), replacement.encode(), text)
    (folder / "net.prototxt").write_bytes(text)
    net, inputs = load(model, files)
    net.save(folder / "net.caffemodel")
    net = deployed(folder, inputs)
    (folder / "net.onnx").write_bytes(to_onnx(net).SerializeToString())
    np.savez(folder / "inputs.npz", **{name: inputs[name] for name in net.inputs})


def doppio(folder: Path, inputs: Inputs) -> Pass:
    net = deployed(folder, inputs)
    return lambda: net.forward(**inputs)


def runtime(folder: Path, inputs: Inputs) -> Pass:
    session = session_of(folder / "net.onnx")
    return lambda: session.run(None, inputs)


def opencv(folder: Path, inputs: Inputs) -> Pass:
    """From Caffe's own files where OpenCV can run those, and else from the export."""
    import cv2

    cv2.setNumThreads(THREADS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It prints its errors as well as raising them.

    def start(*files: str) -> Pass:
        net = cv2.dnn.readNet(*(str(folder / file) for file in files))
        outputs = net.getUnconnectedOutLayersNames()

        def run() -> object:
            for name, values in inputs.items():
                net.setInput(values, name)
            return net.forward(outputs)

        run()
        return run

    try:
        return start("net.caffemodel", "net.prototxt")
    except cv2.error:
        return start("net.onnx")


def milliseconds(start: Callable[[Path, Inputs], Pass], folder: Path, seconds: float) -> float:
    """The median time from arrays in to arrays out, after a pass and a tenth of that of warm-up."""
    run = start(folder, dict(np.load(folder / "inputs.npz")))
    for least, limit in ((1, seconds / 10), (3, seconds)):
        times: list[float] = []
        while len(times) < least or sum(times) < limit:
            begin = time.perf_counter()
            run()
            times.append(time.perf_counter() - begin)
    return 1e3 * statistics.median(times)


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that no runtime's threads or crash can touch another's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def check_all(models: dict[str, Any], files: Path) -> bool:
    passed = 0
    for name, model in models.items():
        try:
            print(f"ok   {name}: {apart(check_export, model, files)}", flush=True)
            passed += 1
        except Exception as error:  # noqa: BLE001 (Each runtime has its own kinds.)
            print(f"FAIL {name}: {error}", flush=True)
    print(f"{passed} of {len(models)} export and agree")
    return passed == len(models)


def time_all(models: dict[str, Any], files: Path, work: Path, seconds: float) -> None:
    print("| Model | OpenCV | ONNX Runtime | Doppio | Lead |\n| --- | ---: | ---: | ---: | ---: |")
    leads = []
    for name, model in models.items():
        if not (work / name / "inputs.npz").exists():
            apart(prepare, model, files, work / name)
        peers = [np.inf, apart(milliseconds, runtime, work / name, seconds)]
        with contextlib.suppress(Exception):  # It cannot run every model.
            peers[0] = apart(milliseconds, opencv, work / name, seconds)
        ours = apart(milliseconds, doppio, work / name, seconds)
        leads.append(min(peers) / ours)
        cells = ["-" if ms == np.inf else f"{float(f'{ms:.3g}'):g}" for ms in (*peers, ours)]
        print(f"| {name} | {' | '.join(cells)} | {leads[-1]:.2f}x |", flush=True)
    print(f"| Geometric mean | | | | **{statistics.geometric_mean(leads):.2f}x** |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="the folder with check.py and expected.json")
    parser.add_argument("models", nargs="*", help="the default is all")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each model and runtime")
    parser.add_argument("--keep", type=Path, help="a folder for the files (10 GB) to stay in")
    args = parser.parse_args()
    caffe.init_log(2)
    sys.path.insert(0, str(args.suite))
    models = json.loads((args.suite / "expected.json").read_text())
    models = {name: models[name] for name in args.models or models}
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "files")
        importlib.import_module("check").unpack(files)
        if args.check:
            sys.exit(not check_all(models, files))
        time_all(models, files, args.keep or Path(scratch), args.seconds)


if __name__ == "__main__":
    main()
