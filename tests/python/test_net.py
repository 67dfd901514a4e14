"""Nets, solvers and Python layers. The expected values are worked by hand."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD
from numpy.testing import assert_allclose

import caffe

INPUT = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [2, 2] } } }'
ONES = 'layer { name: "in" type: "DummyData" top: "x" dummy_data_param { shape { dim: [2, 2] } '
ONES += "data_filler { value: 1 } } }"
# h = 2 * (the sum of a row), y = h^2
BODY = """
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "h"
        inner_product_param { num_output: 1 bias_term: false weight_filler { value: 2 } } }
layer { name: "square" type: "Power" bottom: "h" top: "y" power_param { power: 2 } }"""
LOSS = 'layer { name: "loss" type: "Reduction" bottom: "y" top: "loss" loss_weight: 1 }'
X = np.array([[1, 2], [3, 4]])


def python_layer(name, module="own_layers"):
    return f"""layer {{ name: "own" type: "Python" bottom: "x" top: "y"
        python_param {{ module: "{module}" layer: "{name}" param_str: "3" }} }}"""


def make_net(text=INPUT + BODY, **options):
    Path("net").write_text("force_backward: true " + text)
    return caffe.Net(Path("net"), caffe.TEST, **options)


def solver_file(net=ONES + BODY + LOSS, fields="base_lr: 0.01 max_iter: 2"):
    Path("net").write_text(net)
    Path("solver").write_text(f'net: "net" lr_policy: "fixed" snapshot_prefix: "run" {fields}')
    return "solver"


def test_a_net_describes_itself():
    net = make_net(INPUT + BODY + LOSS + 'layer { name: "s" type: "TanH" bottom: "h" top: "a" }')
    splits = ["h_fc_0_split_0", "h_fc_0_split_1"]
    assert list(net.blobs) == ["x", "h", *splits, "y", "loss", "a"]
    assert list(net.layer_dict) == ["in", "fc", "h_fc_0_split", "square", "loss", "s"]
    assert [layer.type for layer in net.layers[:3]] == ["Input", "InnerProduct", "Split"]
    assert (net.inputs, net.outputs) == (["x"], ["a", "loss"])
    assert (net.top_names["h_fc_0_split"], net.bottom_names["s"]) == (splits, splits[1:])
    assert (net.blob_loss_weights["loss"], net.blob_loss_weights["y"]) == (1, 0)
    assert {name: [b.shape for b in blobs] for name, blobs in net.params.items()} == {
        "fc": [(1, 2)]
    }
    x = net.blobs["x"]
    assert (x.count, x.num, x.channels, x.height, x.width) == (4, 2, 2, 1, 1)


def test_the_private_names_of_pycaffe_are_there():
    net = make_net(INPUT + python_layer("Times") + LOSS)
    assert (net._bottom_ids(1), net._top_ids(1), net._inputs, net._outputs) == ([0], [1], [0], [2])
    assert net._blob_loss_weights == [0, 0, 1]
    assert [batch["x"].tolist() for batch in net._batch({"x": [1, 2, 3]})] == [[1, 2], [3, 0]]
    assert caffe.pycaffe.Net is caffe._caffe.Net is caffe.Net
    own = net.layer_dict["own"]
    assert isinstance(own.blobs, caffe._caffe.BlobVec)
    assert (own.param_str_, str(own.phase), own.name) == ("3", "TEST", "own")


def test_stages_and_level_choose_layers():
    text = INPUT + 'layer { name: "t" type: "TanH" bottom: "x" top: "t" '
    text += 'include { stage: "a" min_level: 2 } }'
    assert make_net(text, level=2, stages=["a"]).outputs == ["t"]
    assert make_net(text, level=1, stages=["a"]).outputs == ["x"]


def test_passes_whole_and_in_part():
    net = make_net()
    results = net.forward(["h"], x=X)
    assert {k: v.ravel().tolist() for k, v in results.items()} == {"y": [36, 196], "h": [6, 14]}
    assert net.backward(y=[[1], [0]])["x"].tolist() == [[24, 24], [0, 0]]
    assert net.params["fc"][0].diff.tolist() == [[12, 24]]
    net.clear_param_diffs()
    assert not net.params["fc"][0].diff.any()
    assert list(net.forward(end="fc")) == ["h"]
    net.blobs["h"].data[...] = 5
    assert net.forward(start="square")["y"].tolist() == [[25], [25]]
    assert net.backward(end="square")["h"].tolist() == [[10], [0]]


def test_a_pass_that_starts_beyond_a_split_sees_what_was_written_before_it():
    net = make_net(INPUT + BODY + 'layer { name: "s" type: "TanH" bottom: "x" top: "a" }')
    net.forward()
    net.blobs["x"].data[...] = X
    assert net.forward(start="fc")["y"].tolist() == [[36], [196]]
    net.blobs[net.bottom_names["fc"][0]].data[...] = 1
    assert net.forward(start="fc")["y"].tolist() == [[16], [16]]


def test_diffs_outlast_later_forward_passes():
    net = make_net(INPUT + BODY + LOSS)
    net.forward(x=X)
    net._backward(3, 0)
    net.forward(x=-X)
    assert net.blobs["h"].diff.tolist() == [[12], [28]]


def test_a_backward_pass_in_parts_is_not_disturbed_by_the_one_before():
    net = make_net(INPUT + BODY + LOSS)
    net.forward(x=X, end="fc")
    net.forward(start="square")
    net._backward(3, 0)
    net.forward(x=-X)
    assert net.backward(end="square")["h"].tolist() == [[-12], [-28]]


def test_any_number_of_rows():
    net, rows = make_net(), np.arange(10).reshape(5, 2)
    assert net.forward_all(x=rows)["y"].ravel().tolist() == [4, 100, 324, 676, 1156]
    values, diffs = net.forward_backward_all(["h"], x=rows, y=np.ones((5, 1)))
    assert values["h"].ravel().tolist() == [2, 10, 18, 26, 34]
    assert diffs["x"][:, 0].tolist() == [8, 40, 72, 104, 136]


def test_views_are_live_and_outlive_what_they_view():
    net = make_net()
    weights, y = net.params["fc"][0].data, net.forward(x=X)["y"]
    weights[...] = 1
    net.forward()
    assert y.tolist() == [[9], [49]]
    net.params["fc"][0].data *= 2
    net.forward()
    h, x = net.blobs["h"], net.blobs["x"].data
    net.blobs["x"].reshape(np.int64(1000), 2)
    del net
    gc.collect()
    assert (h.data.tolist(), x.tolist(), weights.tolist()) == ([[6], [14]], X.tolist(), [[2, 2]])


def test_dlpack_shares_memory():
    net = make_net()
    net.backward(y=np.ones_like(net.forward(x=X)["y"]))
    assert np.from_dlpack(net.blobs["x"]).ctypes.data == net.blobs["x"].data.ctypes.data
    assert np.from_dlpack(net.blobs["h"].diff_tensor).tolist() == [[12], [28]]


def test_pytorch_and_cupy_share_gpu_memory(gpu):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    net = make_net()
    for scale in range(1, 8):  # Long enough for the plan to be captured.
        with torch.cuda.stream(torch.cuda.Stream() if scale % 2 else None):
            x = torch.from_dlpack(net.blobs["x"])
            x.copy_(torch.tensor(X, device="cuda") * scale)
            if scale % 2:
                torch.cuda.current_stream().synchronize()
            net.forward()
            y = torch.from_dlpack(net.blobs["y"])
            assert y.is_cuda and y.tolist() == [[36 * scale**2], [196 * scale**2]]
    assert cupy.from_dlpack(net.blobs["y"]).data.ptr == y.data_ptr()
    torch.from_dlpack(net.blobs["y"].diff_tensor).fill_(1)
    net.backward()
    assert torch.from_dlpack(net.blobs["h"].diff_tensor).tolist() == [[84], [196]]
    torch.from_dlpack(net.params["fc"][0]).fill_(1)
    assert net.forward(x=X)["y"].tolist() == [[9], [49]]


def test_a_live_gpu_tensor_counts_as_written(gpu):
    torch = pytest.importorskip("torch")
    net = make_net()
    x, weights = torch.from_dlpack(net.blobs["x"]), torch.from_dlpack(net.params["fc"][0])
    for scale in range(1, 8):
        x.fill_(scale)
        assert net.blobs["x"].data.tolist() == [[scale] * 2] * 2
        weights.fill_(scale)
        assert net.forward()["y"].tolist() == [[4 * scale**4]] * 2
    x.fill_(0)
    assert net.blobs["h"].data.tolist() == [[98], [98]]
    net.forward(x=X)
    assert x.tolist() == X.tolist()


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_weights_are_saved_and_shared(save):
    net = make_net()
    net.params["fc"][0].data[...] = [5, 7]
    getattr(net, save)("weights")
    for loaded in caffe.Net("net", "weights", caffe.TEST), make_net(weights="weights"):
        assert loaded.params["fc"][0].data.tolist() == [[5, 7]]
    loaded.share_with(net)
    net.params["fc"][0].data[...] = 1
    assert loaded.forward(x=X)["y"].tolist() == [[9], [49]]


def test_memory_data_keeps_its_arrays():
    net = make_net("""layer { name: "in" type: "MemoryData" top: "x" top: "label"
        memory_data_param { batch_size: 1 channels: 1 height: 1 width: 2 } }""")
    net.set_input_arrays(X.reshape(2, 1, 1, 2), [7, 8])
    gc.collect()
    assert [net.forward()["label"].item() for _ in range(3)] == [7, 8, 7]
    with pytest.raises(caffe.Error, match=r"\(rows, 1, 1, 2\)"):
        net.set_input_arrays(X, [7, 8])


def test_hooks_hear_each_layer_and_do_not_leak_their_net():
    def run():
        net, heard = make_net(), []
        net.after_forward(lambda index: heard.append(net._layer_names[index]))
        net.before_backward(heard.append)
        net.forward()
        net.backward()
        assert heard == ["in", "fc", "square", 2, 1, 0]
        return weakref.ref(net)

    reference = run()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda net: caffe.Net("missing", caffe.TEST), RuntimeError, "missing"),
        (lambda net: caffe.Net("net", 7), RuntimeError, "caffe.TRAIN"),
        (lambda net: caffe.Net("net", "weights"), TypeError, "phase is missing"),
        (lambda net: caffe.Net("net", caffe.TEST, "file"), TypeError, "weights='file'"),
        (lambda net: net.copy_from("missing"), RuntimeError, "missing"),
        (lambda net: net.forward(z=X), ValueError, "each of"),
        (lambda net: net.forward(x=X[:1]), ValueError, "reshape the blob"),
        (lambda net: net.forward(end="z"), ValueError, "no layer 'z'"),
        (lambda net: net.forward(start="square", end="in"), RuntimeError, "not a range"),
        (lambda net: net.blobs["x"].reshape(-1), RuntimeError, "-1"),
        (lambda net: net.blobs["x"].reshape((1, 2)), TypeError, "each axis"),
        (lambda net: caffe.set_device(1000), RuntimeError, "GPU"),
        (lambda net: make_net(INPUT + python_layer("Times", "absent")), ImportError, "PYTHONPATH"),
        (lambda net: make_net(INPUT + python_layer("Absent")), RuntimeError, "no class 'Absent'"),
        (lambda net: make_net(INPUT + python_layer("Faulty")).forward(), ZeroDivisionError, "purp"),
    ],
)
def test_mistakes_raise_and_leave_the_net_usable(call, error, words):
    net = make_net()
    with pytest.raises(error, match=words):
        call(net)
    assert net.forward(x=X)["y"].tolist() == [[36], [196]]


def test_a_python_layer_runs_both_ways():
    net = make_net(INPUT + python_layer("Times"))
    layer = net.layer_dict["own"]
    assert (type(layer).__name__, layer.type, layer.phase) == ("Times", "Python", caffe.TEST)
    assert net.forward(x=X)["y"].tolist() == [[3, 6], [9, 12]]
    assert net.backward(y=X)["x"].tolist() == [[3, 6], [9, 12]]
    assert net.params["own"][0].diff.tolist() == [30]
    del net
    gc.collect()
    with pytest.raises(caffe.Error, match="its net is gone"):
        layer.top.data.sum()


@pytest.mark.parametrize(
    "layer, status, words", [("Times", 0, "loss = 11.84"), ("Faulty", 1, "Error: on purpose")]
)
def test_the_program_runs_python_layers(layer, status, words):
    file = solver_file(ONES + python_layer(layer) + LOSS, "base_lr: 0.01 max_iter: 2 display: 1")
    command = ["env", "GLOG_minloglevel=0", BUILD / "tools/caffe", "train", "--solver", file]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout.splitlines()[0]) == (status, "phase 0"), ended.stderr
    assert words in ended.stderr


def test_a_solver_steps_saves_and_resumes():
    solver = caffe.get_solver(solver_file())
    assert (type(solver), solver.param.max_iter, solver.test_nets) == (caffe.SGDSolver, 2, [])
    solver.step(1)  # loss = 2 * (w1 + w2)^2, so each gradient is 4 * (w1 + w2).
    assert_allclose(solver.net.params["fc"][0].data, 1.84)
    assert solver.net.blobs["h"].data.ravel().tolist() == pytest.approx([4, 4])
    solver.snapshot()
    resumed = caffe.SGDSolver("solver")
    resumed.solve("run_iter_1.solverstate")
    deployed = make_net()
    resumed.share_weights(deployed)
    assert_allclose(deployed.params["fc"][0].data, 1.84 * 0.92, rtol=1e-6)
    assert resumed.iter == 2 and Path("run_iter_2.caffemodel").exists()


def test_the_class_decides_the_rule_and_callbacks_may_edit_gradients():
    solver, starts = caffe.AdaGradSolver(solver_file()), []
    weights = solver.net.params["fc"][0]
    solver.add_callback(lambda: starts.append(solver.iter), lambda: weights.diff.fill(-5))
    solver.step(1)
    assert starts == [0]
    assert_allclose(weights.data, 2.01)


def test_ctrl_c_stops_training_with_a_snapshot_while_other_threads_run():
    solver = caffe.get_solver(solver_file(fields="base_lr: 0.01 max_iter: 2000000000"))

    def interrupt():
        while solver.iter == 0:
            pass
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        solver.solve()
    signal.signal(signal.SIGINT, previous)
    stopped = solver.iter
    assert Path(f"run_iter_{stopped}.solverstate").exists()
    solver.step(1)
    assert solver.iter == stopped + 1


def test_running_a_net_imports_only_numpy_and_ends_cleanly():
    make_net(INPUT + python_layer("Times"))
    script = "import caffe, sys; net = caffe.Net('net', 1); y = net.forward(); "
    script += "assert not {'google.protobuf', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
