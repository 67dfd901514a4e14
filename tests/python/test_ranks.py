"""Training under mpirun, on the CPU."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD
from PIL import Image

from caffe.proto import caffe_pb2

pytestmark = pytest.mark.skipif(
    not (shutil.which("mpirun") and (BUILD / "lib/libdoppio_mpi.so").exists()),
    reason="the build has no MPI",
)
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n"]

CLASSIFIER = """
layer { name: 'data' type: 'Data' top: ['x', 'label']
        data_param { source: 'db' batch_size: BATCH shuffle: true }
        transform_param { crop_size: 8 random_resized_crop {} mirror: true scale: 0.004 } }
layer { name: 'conv' type: 'Convolution' bottom: 'x' top: 'h'
        convolution_param { num_output: 6 kernel_size: 3 weight_filler { type: 'msra' } } }
layer { name: 'scale' type: 'Scale' bottom: 'h' top: 'h' scale_param { bias_term: true } }
layer { name: 'tanh' type: 'TanH' bottom: 'h' top: 'h' }
MORE
layer { name: 'fc' type: 'InnerProduct' bottom: 'h' top: 'scores'
        inner_product_param { num_output: 3 weight_filler { type: 'xavier' } } }
layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: ['scores', 'label'] top: 'loss' }"""

# What differs from rank to rank: statistics, random numbers and a recurrent state.
RESTLESS = """
layer { name: 'norm' type: 'BatchNorm' bottom: 'h' top: 'h' }
layer { name: 'drop' type: 'Dropout' bottom: 'h' top: 'h' }
layer { name: 'on' type: 'DummyData' top: 'on'
        dummy_data_param { shape { dim: [BATCH, 6] } data_filler { value: 1 } } }
layer { name: 'rnn' type: 'RNN' bottom: ['h', 'on'] top: 'r'
        recurrent_param { num_output: 36 weight_filler { type: 'xavier' } } }
layer { name: 'size' type: 'Reduction' bottom: 'r' top: 'size' loss_weight: 0.01
        reduction_param { operation: SUMSQ } }"""

LISTED = """
layer { name: 'list' type: 'ImageData' top: ['a', 'b'] image_data_param { source: 'list' } }
layer { name: 'quiet' type: 'Silence' bottom: ['a', 'b'] }"""


@pytest.fixture(autouse=True)
def database(scratch, monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "0")
    random = np.random.default_rng(0)
    for number in range(23):
        Path(f"images/{number % 3}").mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 256, (12, 12, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{number % 3}/{number}.jpg")
    subprocess.run([BUILD / "tools/convert_imageset", "--seed=1", "images", "db"], check=True)


def start(name, ranks, batch, settings, *flags, more="", wrapper=()):
    Path("net").write_text(CLASSIFIER.replace("MORE", more).replace("BATCH", str(batch)))
    Path("solver").write_text(
        f"net: 'net' base_lr: 0.02 momentum: 0.9 lr_policy: 'fixed' snapshot_prefix: '{name}' "
        + settings
    )
    command = [BUILD / "tools/caffe", "train", "--solver=solver", *flags]
    with open(f"{name}.log", "w") as log:
        return subprocess.Popen([*MPIRUN, str(ranks), *wrapper, *command], stderr=log, stdout=log)


def train(name, *arguments, **options):
    assert start(name, *arguments, **options).wait(120) == 0, Path(f"{name}.log").read_text()


def weights(file):
    net = caffe_pb2.NetParameter.FromString(Path(file).read_bytes())
    return np.concatenate([blob.data for layer in net.layer for blob in layer.blobs])


def last_rank_once_running(launcher, state):
    deadline = time.monotonic() + 120
    while not Path(state).exists():
        assert launcher.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
    return max(map(int, children.split()))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, "weight_decay: 0.01 test_iter: 2 test_interval: 7"),
        (3, "iter_size: 2 clip_gradients: 0.5 layer_wise_reduce: false"),
    ],
)
def test_ranks_give_the_weights_of_one_process_with_all_their_batches(ranks, settings):
    settings += " max_iter: 20 display: 10 random_seed: 5"
    train("one", 1, 4 * ranks, settings)
    train("all", ranks, 4, settings)
    train("part", 1, 4, settings)
    one, together, part = (weights(f"{name}_iter_20.caffemodel") for name in ("one", "all", "part"))
    np.testing.assert_allclose(together, one, atol=2e-6)
    assert abs(part - one).max() > 1e-3
    assert Path("all.log").read_text().count("Optimization Done") == 1


def test_a_killed_rank_ends_the_rest_and_the_snapshot_resumes_exactly():
    launcher = start("killed", 2, 4, "max_iter: 100000000 snapshot: 50", more=RESTLESS)
    os.kill(last_rank_once_running(launcher, "killed_iter_100.solverstate"), signal.SIGKILL)
    assert launcher.wait(60) != 0
    train("again", 2, 4, "max_iter: 100", "--snapshot=killed_iter_50.solverstate", more=RESTLESS)
    assert (weights("again_iter_100.caffemodel") == weights("killed_iter_100.caffemodel")).all()


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_a_signal_to_one_rank_stops_all_with_a_snapshot(sent, status):
    launcher = start("run", 2, 4, "max_iter: 100000000 snapshot: 500")
    os.kill(last_rank_once_running(launcher, "run_iter_500.solverstate"), sent)
    assert launcher.wait(60) == status
    *_, saved, stopped, _ = re.findall("^I.*", Path("run.log").read_text(), re.MULTILINE)
    assert "Snapshotting solver state" in saved and "stopped early" in stopped


def test_an_error_in_one_rank_ends_the_rest():
    Path("list").write_text("images/0/0.jpg 0\n" * 9 + "net 0\n")  # Only rank 1 gets to that.
    assert start("run", 2, 4, "max_iter: 100 snapshot: 10", more=LISTED).wait(60) != 0
    assert "list:10: net: it is damaged" in Path("run.log").read_text()
    assert not list(Path().glob("run_iter_*"))


def test_the_tasks_of_a_slurm_step_join_through_pmix():
    srun = ["env", "-u", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS=2"]  # mpirun serves PMIx.
    train("run", 2, 4, "max_iter: 1", wrapper=srun)
    assert "Training on 2 ranks" in Path("run.log").read_text()
    assert start("run", 3, 4, "max_iter: 1", wrapper=srun).wait(60) != 0
    assert "srun started 2 processes, but MPI joins 3" in Path("run.log").read_text()


def test_ranks_with_different_solvers_are_refused():
    own = 'sed s/run/run$PMIX_RANK/ solver > solver$PMIX_RANK; exec "$@" --solver=solver$PMIX_RANK'
    assert start("run", 2, 4, "max_iter: 1", wrapper=["sh", "-c", own, "sh"]).wait(60) != 0
    assert 'rank 1 has the snapshot_prefix "run1"' in Path("run.log").read_text()


def test_a_rank_that_meets_a_bad_record_saves_the_work_so_far():
    Path("list").write_text("images/0/0.jpg 0\n" * 241 + "net 0\n")  # Rank 1's, in iteration 120.
    assert start("run", 2, 4, "max_iter: 200 random_seed: 1", more=LISTED).wait(60) != 0
    train("short", 2, 4, "max_iter: 120 random_seed: 1", more=LISTED)
    assert (weights("run_iter_120.caffemodel") == weights("short_iter_120.caffemodel")).all()
    train("run", 2, 4, "max_iter: 121", "--snapshot=run_iter_120.solverstate")
