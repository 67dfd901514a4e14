"""Times CPU inference on the suite of published models, beside OpenCV's dnn and ONNX Runtime.

    PYTHONPATH=build/python python3 bench/zoo.py ZOO_FOLDER [MODEL...]

With --check it times nothing, but exports each net as it is, losses included, and requires that
onnx's checker accepts it and that ONNX Runtime gives Doppio's outputs. With --in_opencv it does
that for each inference net and the cv2 that is installed. With --dnn it compares caffe.dnn with
OpenCV 4 on Caffe's own files, in results and in time. With --reimport it requires that each
export, imported again, gives the net's outputs.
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
from caffe.importer import from_onnx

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
    names = [output.name for output in session.get_outputs()]
    return agreement(model, dict(zip(names, session.run(None, inputs))), net.forward())


def check_import(model: Any, files: Path) -> str:
    net, inputs = load(model, files)
    imported = from_onnx(to_onnx(net), {name: x.shape for name, x in inputs.items()})
    return agreement(model, imported.net().forward(**inputs), net.forward())


def agreement(model: Any, results: Inputs, expected: Inputs) -> str:
    worst = 0.0
    for name, theirs in results.items():
        wanted = expected[name]
        assert theirs.shape == wanted.shape, f"{name} is {theirs.shape}, not {wanted.shape}"
        if model.get("detections") and wanted.shape[3:] == (7,):  # Rows of like score may swap.
            errors = np.abs(theirs[0, 0, :, None] - wanted[0, 0]).max(axis=2).min(axis=0)
        else:
            errors = np.abs(theirs - wanted) / (np.abs(wanted) + np.sqrt(np.mean(wanted**2)) + 1e-9)
        assert errors.max() <= 1e-3, f"{name} is off by {errors.max():.2g}"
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


def through(dnn: Any, inputs: Inputs, *files: Path) -> Callable[[], Inputs]:
    net = dnn.readNet(*map(str, files))
    outputs = net.getUnconnectedOutLayersNames()

    def run() -> Inputs:
        for name, values in inputs.items():
            net.setInput(values, name)
        return dict(zip(outputs, net.forward(outputs)))

    run()
    return run


def quiet_opencv() -> Any:
    import cv2

    cv2.setNumThreads(THREADS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It prints its errors as well as raising them.
    return cv2


def opencv_4(folder: Path, inputs: Inputs) -> Callable[[], Inputs]:
    return through(quiet_opencv().dnn, inputs, folder / "net.caffemodel", folder / "net.prototxt")


def caffe_dnn(folder: Path, inputs: Inputs) -> Callable[[], Inputs]:
    return through(caffe.dnn, inputs, folder / "net.caffemodel", folder / "net.prototxt")


def opencv(folder: Path, inputs: Inputs) -> Pass:
    """From Caffe's own files where OpenCV can run those, and else from the export."""
    try:
        return opencv_4(folder, inputs)
    except quiet_opencv().error:
        return through(quiet_opencv().dnn, inputs, folder / "net.onnx")


def check_in_opencv(model: Any, folder: Path) -> str:
    inputs = dict(np.load(folder / "inputs.npz"))
    results = through(quiet_opencv().dnn, inputs, folder / "net.onnx")()
    return agreement(model, results, deployed(folder, inputs).forward(**inputs))


def check_dnn(model: Any, folder: Path) -> str:
    inputs = dict(np.load(folder / "inputs.npz"))
    try:
        expected = opencv_4(folder, inputs)()
    except quiet_opencv().error:
        return ""
    return agreement(model, caffe_dnn(folder, inputs)(), expected)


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


def check_all(
    models: dict[str, Any], check: Callable[..., str], place: Callable[[str], Path]
) -> bool:
    passed = 0
    for name, model in models.items():
        try:
            print(f"ok   {name}: {apart(check, model, place(name))}", flush=True)
            passed += 1
        except Exception as error:  # noqa: BLE001 (Each runtime has its own kinds.)
            print(f"FAIL {name}: {error}", flush=True)
    print(f"{passed} of {len(models)} agree")
    return passed == len(models)


def time_dnn(models: dict[str, Any], folder_of: Callable[[str], Path], seconds: float) -> None:
    print("| Model | Results | OpenCV 4 | caffe.dnn | Lead |\n| --- | --- | ---: | ---: | ---: |")
    leads = []
    for name, model in models.items():
        try:
            verdict = apart(check_dnn, model, folder_of(name))
        except (AssertionError, caffe.Error) as error:
            verdict = str(error)
        if verdict:  # Else OpenCV cannot run it.
            times = [
                apart(milliseconds, x, folder_of(name), seconds) for x in (opencv_4, caffe_dnn)
            ]
            leads.append(times[0] / times[1])
            cells = f"{times[0]:.3g} | {times[1]:.3g} | {leads[-1]:.2f}x"
            print(f"| {name} | {verdict} | {cells} |", flush=True)
    print(f"| Geometric mean of {len(leads)} | | | | **{statistics.geometric_mean(leads):.2f}x** |")


def time_all(models: dict[str, Any], folder_of: Callable[[str], Path], seconds: float) -> None:
    print("| Model | OpenCV | ONNX Runtime | Doppio | Lead |\n| --- | ---: | ---: | ---: | ---: |")
    leads = []
    for name in models:
        peers = [np.inf, apart(milliseconds, runtime, folder_of(name), seconds)]
        with contextlib.suppress(Exception):  # It cannot run every model.
            peers[0] = apart(milliseconds, opencv, folder_of(name), seconds)
        ours = apart(milliseconds, doppio, folder_of(name), seconds)
        leads.append(min(peers) / ours)
        cells = ["-" if ms == np.inf else f"{float(f'{ms:.3g}'):g}" for ms in (*peers, ours)]
        print(f"| {name} | {' | '.join(cells)} | {leads[-1]:.2f}x |", flush=True)
    print(f"| Geometric mean | | | | **{statistics.geometric_mean(leads):.2f}x** |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="the folder with check.py and expected.json")
    parser.add_argument("models", nargs="*", help="the default is all")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--reimport", action="store_true")
    parser.add_argument("--in_opencv", action="store_true")
    parser.add_argument("--dnn", action="store_true")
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

        def folder_of(name: str) -> Path:
            folder: Path = (args.keep or Path(scratch)) / name
            if not (folder / "inputs.npz").exists():
                apart(prepare, models[name], files, folder)
            return folder

        if args.check or args.reimport:
            check = check_import if args.reimport else check_export
            sys.exit(not check_all(models, check, lambda _: files))
        if args.in_opencv:
            sys.exit(not check_all(models, check_in_opencv, folder_of))
        (time_dnn if args.dnn else time_all)(models, folder_of, args.seconds)


if __name__ == "__main__":
    main()
