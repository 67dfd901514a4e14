"""The programs among other processes: signals, locks, launchers, pipes and full disks."""

import contextlib
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BUILD

import caffe

NET = """
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param {
        num_output: 90 weight_filler { type: "xavier" } bias_filler { value: 1 } } }"""
LOSS = """
layer { name: "loss" type: "Reduction" bottom: "fc" top: "loss" loss_weight: 1
        reduction_param { operation: SUMSQ } }"""
TRAIN = "caffe train --solver=solver"
ENDLESS = "max_iter: 2000000000 display: 1000"
EXPORT = "caffe export --model=deploy --weights=weights --output="


@pytest.fixture(autouse=True)
def files(scratch, monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "0")
    monkeypatch.setenv("GLOG_logtostderr", "1")
    monkeypatch.setenv("DOPPIO_PYTHON", sys.executable)
    monkeypatch.setenv("PATH", f"{BUILD / 'tools'}:{os.environ['PATH']}")
    Path("deploy").write_text(NET)
    Path("net").write_text(NET + LOSS)
    caffe.Net("deploy", caffe.TEST).save("weights")
    Path("curves.csv").write_text("iteration,seconds,net,name,value\n0,0,train,loss,1\n")
    write_solver("max_iter: 2 display: 1")


def write_solver(settings, name="solver", prefix="run"):
    Path(name).write_text(
        f"net: 'net' base_lr: 0.001 lr_policy: 'fixed' snapshot_prefix: '{prefix}' {settings}"
    )


def shell(command, status=0, **streams):
    done = subprocess.run(
        command, shell=True, timeout=120, check=False, **{"stderr": subprocess.PIPE} | streams
    )
    assert done.returncode == status, done.stderr
    return (done.stderr or b"").decode()


@contextlib.contextmanager
def training(flags=""):
    write_solver(ENDLESS)
    with subprocess.Popen(f"exec {TRAIN} {flags}", shell=True, stderr=subprocess.PIPE) as job:
        try:
            assert any(b"Iteration 0, lr" in line for line in job.stderr)
            yield job
        finally:
            job.kill()


@contextlib.contextmanager
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        yield pipe


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_a_stop_takes_its_snapshot_though_the_log_is_closed(sent, status):
    with training() as job:
        job.stderr.close()
        job.send_signal(sent)
        assert job.wait(60) == status
    assert list(Path().glob("run_iter_*.solverstate"))


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_exception_of_the_programs_own_keeps_the_work_so_far(error):
    write_solver("max_iter: 1000")
    solver = caffe.SGDSolver("solver")

    def fail():
        if solver.iter == 150:
            raise error

    solver.add_callback(lambda: None, fail)
    with pytest.raises(error):
        solver.solve()
    resumed = caffe.SGDSolver("solver")
    resumed.restore("run_iter_150.solverstate")
    assert (resumed.net.params["fc"][1].data == solver.net.params["fc"][1].data).all()


def test_a_second_process_is_refused_a_live_prefix():
    before = {*os.listdir(), "live.csv", "same", "other"}
    with training("--metrics=live.csv"):
        write_solver("max_iter: 1 display: 1", "same", "./run")
        write_solver("max_iter: 1", "other", "run2")
        message = shell("caffe train --solver=same --metrics=live.csv", 1)
        assert 'another process is training with the snapshot_prefix "./run"' in message
        bystander = caffe.SGDSolver("same")
        bystander.step(1)  # It saves nothing.
        with pytest.raises(caffe.Error, match="another process"):
            bystander.snapshot()
        assert set(os.listdir()) == before
        shell("caffe train --solver=other")
    shell("caffe train --solver=same")  # The first was killed.


def test_solvers_of_one_process_share_a_prefix_and_its_workers_do_not_hold_it():
    write_solver("max_iter: 2 snapshot: 1")
    solvers = [caffe.SGDSolver("solver") for _ in range(2)]
    for solver in solvers:
        solver.step(1)
    if (worker := os.fork()) == 0:
        signal.pause()
        os._exit(0)
    try:
        solvers[0].solve()
        assert "another process" in shell(TRAIN, 1)
        solvers[1].solve()
        shell(TRAIN)
    finally:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)


def test_metrics_that_a_run_would_drop_are_set_aside():
    def iterations(name):
        rows = Path(name).read_text().splitlines()[1:]
        return [int(row.split(",")[0]) for row in rows if ",loss," in row]

    write_solver("max_iter: 2 display: 1 snapshot: 1")
    shell(f"{TRAIN} --metrics=m.csv")
    write_solver("max_iter: 3 display: 1")
    shell(f"{TRAIN} --metrics=m.csv --snapshot=run_iter_2.solverstate")
    write_solver("max_iter: 2 display: 1")
    shell(f"{TRAIN} --metrics=m.csv --snapshot=run_iter_1.solverstate")
    write_solver("max_iter: 1 display: 1")
    shell(f"{TRAIN} --metrics=m.csv")
    assert {path.name: iterations(path) for path in Path().glob("m.*")} == {
        "m.old1.csv": [0, 1, 2, 3],
        "m.old2.csv": [0, 1, 2],
        "m.csv": [0, 1],
    }


def test_a_flag_accepts_edited_weights():
    shell(TRAIN)
    os.replace("weights", "run_iter_2.caffemodel")
    assert "--accept_edited_weights" in shell(f"{TRAIN} --snapshot=run_iter_2.solverstate", 1)
    shell(f"{TRAIN} --snapshot=run_iter_2.solverstate --accept_edited_weights")


def test_training_goes_on_without_its_metrics_and_then_fails():
    write_solver("max_iter: 20000 display: 1")  # More rows than a pipe holds.
    message = shell(f"({TRAIN} --metrics=/dev/stdout; echo status $? >&2) | head -1 > /dev/null")
    assert "the metrics are incomplete" in message and message.endswith("status 1\n")
    assert Path("run_iter_20000.solverstate").exists()


@pytest.mark.parametrize(
    ("variables", "status"),
    [
        ("SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", 1),  # srun
        ("PMI_SIZE=2 PMI_RANK=0", 1),  # MPICH
        ("SLURM_NTASKS=2 SLURM_PROCID=0", 0),  # sbatch
        ("SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=1", 0),  # srun -n 1
        ("SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_SIZE=1", 0),  # mpirun -n 1 in a step's shell
    ],
)
def test_one_of_several_ranks_never_trains_alone(variables, status):
    assert ("cannot join" in shell(f"{variables} {TRAIN}", status)) == bool(status)
    assert Path("run_iter_2.caffemodel").exists() != bool(status)


@pytest.mark.parametrize(
    "command",
    ["caffe summary --model=deploy", "caffe zoo list", f"{sys.executable} -m caffe zoo list"],
    ids=["program", "embedded", "python"],
)
def test_a_result_that_cannot_be_written_is_a_failure(command):
    for ending in ("> /dev/full", ">&-"):
        assert "cannot write the results" in shell(f"{command} {ending}", 1)
    with closed_pipe() as pipe:
        assert "cannot write the results" in shell(command, 1, stdout=pipe)


def test_a_closed_log_is_no_failure_and_enters_no_file():
    shell(f"{TRAIN} --metrics=m.csv 2>&-")
    assert all(row.count(",") == 4 for row in Path("m.csv").read_text().splitlines())
    pytest.importorskip("onnx")
    with closed_pipe() as pipe:
        shell(EXPORT + "/dev/null", stderr=pipe)  # It reports to the log then.


@pytest.fixture(
    params=[
        (EXPORT, "out.onnx", "onnx"),
        ("caffe plot curves.csv --output=", "out.png", "matplotlib"),
        ("caffe summary --model=net --draw=", "out.svg", "caffe"),
        ("upgrade_net_proto_binary weights ", "out", "caffe"),
    ],
    ids=["export", "plot", "summary", "upgrade"],
)
def writer(request):
    """A command, and the file of over 512 bytes that it writes."""
    command, name, module = request.param
    pytest.importorskip(module)
    return f"{command}{name} > /dev/null", Path(name)


def test_an_output_is_whole_or_as_it_was(writer):
    command, path = writer
    Path(target := f"target{path.suffix}").write_text("old")
    path.symlink_to(target)
    before = set(os.listdir())
    assert path.name in shell(f"ulimit -f 1; {command}", 1)
    assert path.read_text() == "old"
    shell(command)
    assert path.is_symlink() and path.stat().st_size > 512 and set(os.listdir()) == before


def test_an_output_goes_into_a_pipe(writer):
    command, path = writer
    os.mkfifo(path)
    shell(f"timeout 100 cat {path} > piped & {command} && wait")
    assert stat.S_ISFIFO(path.stat().st_mode) and Path("piped").stat().st_size > 512
