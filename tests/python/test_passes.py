"""Scripts that look into passes or come between them. The expected values are worked by hand."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_net import BODY, INPUT, LOSS, ONES, X, make_net, python_layer, solver_file

import caffe

pytestmark = pytest.mark.usefixtures("engine")


def layer(kind, bottoms, top, fields="", name=None):
    wires = " ".join(f'bottom: "{bottom}"' for bottom in bottoms.split())
    top_field = f'top: "{top}"' if top else ""
    return f'layer {{ name: "{name or top}" type: "{kind}" {wires} {top_field} {fields} }}\n'


def twice_the_sum(bottom, top):
    fields = "inner_product_param { num_output: 1 bias_term: false weight_filler { value: 2 } }"
    return layer("InnerProduct", bottom, top, fields)


def test_backward_reads_the_current_weights_and_blobs():
    net = make_net()
    for _ in range(3):  # From the second time on, the forward pass has prepared for it.
        net.params["fc"][0].data[...] = 2
        net.forward(x=X)
        net.params["fc"][0].data[...] = [1, -1]
        net.blobs["h"].data[...] = [[1], [2]]
        net.blobs["x"].data[...] = 10
        net.clear_param_diffs()
        assert net.backward(y=[[1], [1]])["x"].tolist() == [[2, -2], [4, -4]]
        assert net.params["fc"][0].diff.tolist() == [[60, 60]]


@pytest.mark.parametrize(
    "text, written, gradient",
    [
        (layer("ReLU", "x", "y"), "x", [[0, 0], [0, 0]]),
        (layer("ReLU", "x", "y"), "y", [[1, 1], [1, 1]]),
        (layer("TanH", "x", "y"), "y", [[0, -3], [-8, -15]]),
        (
            layer("Power", "x", "z")
            + layer("Eltwise", "x z", "y", "eltwise_param { operation: MAX }"),
            "z",
            [[1, 1], [1, 1]],
        ),
    ],
)
def test_each_layer_reads_the_blob_that_caffes_does(text, written, gradient):
    net = make_net(INPUT + text)
    net.forward(x=X)
    net.blobs[written].data[...] = -X
    assert net.backward(y=np.ones((2, 2)))["x"].tolist() == gradient


def test_backward_keeps_the_mask_of_its_forward_pass():
    Path("net").write_text("force_backward: true " + INPUT + layer("Dropout", "x", "y"))
    net = caffe.Net("net", caffe.TRAIN)
    for _ in range(4):
        mask = net.forward(x=np.ones((2, 2)))["y"].copy()
        net.blobs["x"].data[...] = net.blobs["y"].data[...] = 0
        assert net.backward(y=np.ones((2, 2)))["x"].tolist() == mask.tolist()


def test_reading_between_layers_in_place_changes_no_gradient():
    net = make_net(
        INPUT
        + layer("TanH", "x", "y")
        + layer("Power", "y", "y", "power_param { scale: 3 }", "thrice")
    )
    net.after_forward(lambda index: net.blobs["y"].data.sum())
    net.forward(x=X / 4)
    assert_allclose(net.backward(y=np.ones((2, 2)))["x"], 3 / np.cosh(X / 4) ** 2, rtol=1e-5)


def test_backward_needs_no_forward():
    assert make_net(INPUT + twice_the_sum("x", "y")).backward(y=[[1], [3]])["x"].tolist() == [
        [2, 2],
        [6, 6],
    ]


def test_backward_after_a_reshape_is_an_error():
    net = make_net()
    net.forward(x=X)
    net.blobs["x"].reshape(3, 2)
    with pytest.raises(caffe.Error, match=r'"x" had shape \[2, 2\].*run forward again'):
        net.backward()


@pytest.mark.parametrize("view", ["Flatten", "Reshape", "Split"])
@pytest.mark.parametrize("then_in_place", [False, True])
def test_a_view_shows_what_is_written_to_its_bottom(view, then_in_place):
    text = (
        INPUT
        + layer("Power", "x", "p")
        + layer(view, "p", "v", "reshape_param { shape { dim: [2, 2] } }")
    )
    text += layer("ReLU", "v", "v", name="relu") * then_in_place + twice_the_sum("v", "y")
    net = make_net(text)
    net.forward(x=-X)
    assert net.blobs["p"].data.tolist() == (-X).tolist()
    net.blobs["p"].data[...] = X
    assert net.forward(start=net._layer_names[3])["y"].tolist() == [[6], [14]]
    net.blobs["v"].data[...] = 1
    assert net.forward(start=net._layer_names[3])["y"].tolist() == [[4], [4]]


@pytest.mark.parametrize("view", ["Flatten", "Reshape", "Concat"])
def test_a_view_shares_its_diff(view):
    net = make_net(
        INPUT
        + twice_the_sum("x", "h")
        + layer(view, "h", "v", "reshape_param { shape { dim: [2, 1] } }")
        + twice_the_sum("v", "y")
    )
    net.forward(x=X)
    net.backward(y=[[1], [3]], end="y")
    assert net.blobs["h"].diff.tolist() == [[2], [6]]
    net.blobs["v"].diff[...] = [[5], [7]]
    assert net.backward(start="h")["x"].tolist() == [[10, 10], [14, 14]]


def test_the_top_of_a_parameter_is_its_weights():
    text = layer("Parameter", "", "x", "parameter_param { shape { dim: [2, 2] } }")
    solver = caffe.get_solver(solver_file(text + BODY + LOSS))
    solver.net.forward()
    solver.net.blobs["x"].data[...] = 1
    assert solver.net.forward()["loss"] == 32
    solver.step(1)
    assert_allclose(solver.net.blobs["x"].data, 1 - 0.01 * 16)
    assert_allclose(solver.net.blobs["h"].data, 4)


def test_a_recurrent_layer_gives_its_input_a_diff_unasked():
    fields = "recurrent_param { num_output: 1 weight_filler { value: 2 } }"
    text = layer("Input", "", "x", "input_param { shape { dim: [1, 1, 1] } }")
    text += layer("Input", "", "cont", "input_param { shape { dim: [1, 1] } }")
    Path("net").write_text(text + layer("RNN", "x cont", "y", fields) + LOSS)
    net = caffe.Net("net", caffe.TRAIN)
    net.forward()
    net.backward()
    assert net.blobs["x"].diff == 4  # y = tanh(2 * tanh(2 * x)), at x = 0.


@pytest.mark.parametrize(
    "kind, gradient",
    [("MultinomialLogisticLoss", [[0, -1 / 4], [0, -1 / 8]]), ("HingeLoss", [[0.5, 0], [0.5, 0]])],
)
def test_a_loss_reads_the_current_labels_in_backward(kind, gradient):
    labels = layer("Input", "", "label", "input_param { shape { dim: 2 } }")
    net = make_net(INPUT + labels + layer(kind, "x label", "loss"))
    net.forward(x=X, label=[0, 0])
    net.blobs["label"].data[...] = 1
    assert net.backward()["x"].tolist() == gradient


def test_a_loss_is_weighted_by_its_diff():
    solver = caffe.get_solver(solver_file(fields="base_lr: 0"))
    assert solver.net._forward(0, 3) == 32
    solver.net.blobs["loss"].diff[...] = 3
    assert solver.net._forward(0, 3) == 96


def test_a_loss_with_no_top_has_its_weight_in_its_diff():
    target = INPUT.replace('"x"', '"t"')
    net = make_net(INPUT + target + layer("EuclideanLoss", "x t", "", "loss_weight: 3", "loss"))
    assert net.blobs["(automatic)"].diff == 3
    net.forward(x=X, t=0 * X)
    net.blobs["(automatic)"].diff[...] = 4
    assert net.backward()["x"].tolist() == (2 * X).tolist()


def test_a_blob_of_a_failed_pass_is_an_error_and_not_zeros():
    net = make_net()
    net.forward(x=X)
    net.blobs["x"].reshape(2, 3)
    with pytest.raises(caffe.Error, match="weights of shape"):
        net.forward()
    with pytest.raises(caffe.Error, match='data of blob "h" is lost'):
        net.blobs["h"].data.sum()


def test_a_python_layer_sees_what_the_last_pass_left_after_it():
    net, seen = (
        make_net(
            INPUT + python_layer("Times") + layer("Power", "y", "z") + layer("AbsVal", "z", "a")
        ),
        [],
    )
    net.forward(x=X)
    net.layer_dict["own"].reshape = lambda bottom, top: seen.append(net.blobs["z"].data.copy())
    net.forward(x=-X)
    assert seen[0].tolist() == (3 * X).tolist()


def test_assigned_and_appended_parameters_are_used_and_saved():
    net, other = make_net(), make_net()
    net.forward(x=X)
    other.params["fc"][0].data[...] = [1, 0]
    net.params["fc"][0] = other.params["fc"][0]
    assert net.blobs["h"].data.tolist() == [[6], [14]]
    del other
    assert net.forward()["y"].tolist() == [[1], [9]]
    net.save_hdf5("weights.h5")
    assert make_net(weights="weights.h5").params["fc"][0].data.tolist() == [[1, 0]]
    with pytest.raises(caffe.Error, match="has been taken away"):
        net.params["fc"].pop()
    net.params["fc"].add_blob(3)
    net.save("weights")
    saved = caffe.proto.caffe_pb2.NetParameter.FromString(Path("weights").read_bytes())
    assert [list(blob.data) for blob in saved.layer[1].blobs] == [[1, 0], [0, 0, 0]]


def test_a_parameter_assigned_within_a_net_is_shared():
    text = ONES + twice_the_sum("x", "a") + twice_the_sum("x", "b") + layer("Eltwise", "a b", "y")
    solver = caffe.get_solver(solver_file(text + LOSS))
    solver.net.params["b"][0] = solver.net.params["a"][0]
    solver.step(1)
    assert_allclose(solver.net.params["b"][0].data, 2 - 0.01 * 4)


@pytest.mark.parametrize("rule", ["SGD", "Nesterov"])
def test_callbacks_may_add_gradients_run_passes_and_set_the_rate(rule):
    solver, seen = caffe.get_solver(solver_file(fields=f'base_lr: 1 type: "{rule}"')), []
    net, weights = solver.net, solver.net.params["fc"][0]

    def on_gradients_ready():
        seen.append((net.blobs["h"].data[0, 0], net.blobs["h"].diff[0, 0]))
        net.forward()
        solver.param.base_lr = 0.01

    solver.add_callback(lambda: weights.diff.fill(4), on_gradients_ready)
    solver.step(2)  # The gradient is 4 + 4 * (w1 + w2).
    assert_allclose(seen, [(4, 8), (3.6, 7.2)], rtol=1e-6)
    assert_allclose(weights.data, 1.8 - 0.184, rtol=1e-6)


def test_a_program_may_run_the_passes_of_an_iteration_itself():
    solver = caffe.get_solver(solver_file(fields="base_lr: 0.01"))
    solver.net.forward()
    solver.net.backward()
    assert solver.lr == pytest.approx(0.01)
    solver.apply_update()
    assert_allclose(solver.net.params["fc"][0].data, 1.84)
    assert_allclose(solver.net.blobs["h"].data, 4)
    assert solver.iter == 1


DROPOUT = ONES.replace("[2, 2]", "[32, 2]") + layer("Dropout", "x", "kept")


def test_a_seed_acts_on_the_nets_that_exist():
    Path("net").write_text(DROPOUT)
    nets = [caffe.Net("net", caffe.TRAIN) for _ in range(2)]

    def masks(seed, order):
        caffe.set_random_seed(seed)
        return [nets[index].forward()["kept"].tolist() for index in order]

    first = masks(1, [0, 0, 1])
    assert first[0] != first[1] and first[0] != first[2]
    assert masks(1, [1, 1, 0]) == first != masks(2, [0, 0, 1])


def test_a_run_resumes_exactly_after_a_new_seed():
    file = solver_file(DROPOUT + BODY.replace('"x"', '"kept"') + LOSS, "base_lr: 1e-4")
    solver, resumed = caffe.get_solver(file), caffe.get_solver(file)
    solver.step(1)
    caffe.set_random_seed(5)
    solver.step(1)
    solver.snapshot()
    resumed.restore("run_iter_2.solverstate")
    for one in solver, resumed:
        one.step(1)
    assert resumed.net.blobs["kept"].data.tolist() == solver.net.blobs["kept"].data.tolist()


def test_the_visualisation_toolbox_projects_a_diff_back():
    net = make_net(INPUT + layer("ReLU", "x", "r") + twice_the_sum("r", "y"))
    net.forward(x=[[1, -1], [1, -1]])
    assert net.backward_from_layer("y", [[1], [-1]])["x"].tolist() == [[2, 0], [-2, 0]]
    assert net.deconv_from_layer("y", [[1], [-1]])["x"].tolist() == [[2, 2], [0, 0]]


def test_a_blob_that_has_grown_starts_from_zeros():
    net = make_net()
    net.forward(x=X)
    net.backward(y=[[1], [1]])
    net.blobs["x"].reshape(50, 2)
    net.reshape()
    net.blobs["h"].data[0] = 3
    assert net.forward(start="square")["y"].ravel().tolist() == [9] + [0] * 49
    assert not net.blobs["h"].diff.any()


@pytest.mark.parametrize("kind", ["Concat", "Slice"])
def test_a_layer_of_one_part_shows_its_bottom(kind):
    net = make_net(INPUT + layer(kind, "x", "whole") + twice_the_sum("whole", "y"))
    net.forward(x=X)
    net.blobs["x"].data[...] = 1
    assert net.forward(start="y")["y"].tolist() == [[4], [4]]


def test_weights_may_be_read_written_and_reshaped_between_passes():
    net = make_net()
    weights = net.params["fc"][0]
    for value in (2, 2, 1, 1, 3):
        assert net.forward(x=X)["y"][0] == (3 * weights.data[0, 0]) ** 2
        net.forward(x=X)
        weights.data[...] = value
    assert net.blobs["h"].data.tolist() == [[3], [7]]  # The last pass had weights of 1.
    weights.reshape(1, 1, 1, 2)
    assert net.forward(x=X)["y"].tolist() == [[81], [441]]


def test_a_huge_update_loses_the_blobs_that_were_not_kept():
    solver = caffe.get_solver(solver_file(fields="base_lr: 1e8"))
    solver.step(1)
    with pytest.raises(caffe.Error, match="read it once before"):
        solver.net.blobs["h"].data.sum()


def test_a_test_net_has_its_own_weights_until_it_is_tested():
    fields = "base_lr: 0.01 test_iter: 1 test_interval: 2 test_initialization: false"
    solver = caffe.get_solver(solver_file(fields=fields))
    trained, tested = (net.params["fc"][0] for net in (solver.net, solver.test_nets[0]))
    tested.data[...] = 7
    solver.step(1)
    assert_allclose(trained.data, 2 - 0.01 * 16)
    assert tested.data.tolist() == [[7, 7]]
    assert solver.test_nets[0].forward()["loss"] == 2 * 14**2
    solver.step(2)
    assert tested.data.tolist() == trained.data.tolist()


def test_a_test_net_that_was_given_no_weights_runs_with_the_trained_ones():
    fields = "base_lr: 0.01 test_iter: 1 test_interval: 2 test_initialization: false"
    solver = caffe.get_solver(solver_file(fields=fields))
    solver.step(1)
    assert_allclose(solver.test_nets[0].forward()["loss"], 2 * (2 * 1.84) ** 2, rtol=1e-6)


def test_restoring_leaves_the_diffs_alone():
    solver = caffe.get_solver(solver_file(fields="base_lr: 0.01"))
    solver.snapshot()
    solver.step(1)
    solver.restore("run_iter_0.solverstate")
    assert_allclose(solver.net.params["fc"][0].diff, 0.01 * 16)
