"""Threads, forks and the end of the process."""

import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_net import BODY, INPUT, LOSS, ONES, X, make_net, python_layer, solver_file

import caffe

PATIENCE = 30  # Seconds, after which a wait counts as a hang.


def on_another_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert results, "it hangs or fails"
    return results[0]


def in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


def test_threads_take_turns_on_one_solver():
    solver = caffe.get_solver(solver_file(ONES + python_layer("Times") + LOSS))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(solver.step, [50] * 4))
    assert_allclose(solver.net.params["own"][0].data, 3 - 200 * 0.04, rtol=1e-5)


@pytest.mark.parametrize("text", [INPUT + BODY, INPUT + python_layer("Times")])
def test_each_thread_gets_the_results_of_its_own_call(text):
    net = make_net(text)

    def serve(scale):
        rows = np.tile(X * scale, (3, 1))
        results = [
            (net.forward(x=X * scale)["y"].copy(), net.forward_all(x=rows)["y"]) for _ in range(100)
        ]
        return {(one.tobytes() * 3, many.tobytes()) for one, many in results}

    wanted = [net.forward(x=X * scale)["y"].tobytes() * 3 for scale in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, range(4))) == [{(result, result)} for result in wanted]


def test_results_are_live_until_another_thread_calls(engine):
    net = make_net()
    result = net.forward(x=0 * X)["y"]
    on_another_thread(lambda: net.blobs["y"].data)
    net.forward(x=X)
    assert result.tolist() == [[36], [196]]
    on_another_thread(lambda: net.forward(x=2 * X))
    assert result.tolist() == [[36], [196]]
    assert net.blobs["y"].data.tolist() == [[144], [784]]


def test_a_layer_or_callback_may_wait_for_a_thread_that_reads_the_net(engine):
    text = ONES + python_layer("Times") + BODY.replace('"y"', '"z"').replace('"x"', '"y"')
    solver, seen = (
        caffe.get_solver(solver_file(text + LOSS.replace('"y"', '"z"'), "base_lr: 0")),
        [],
    )

    def read(name):
        solver.net.save("weights")
        return solver.net.blobs[name].data[0, 0], solver.net.params["fc"][0].data[0, 0]

    solver.step(1)
    solver.net.layer_dict["own"].reshape = lambda *blobs: seen.append(
        on_another_thread(lambda: read("h"))
    )
    solver.add_callback(lambda: None, lambda: seen.append(on_another_thread(lambda: read("z"))))
    solver.step(1)
    assert seen == [(12, 2), (144, 2)]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("text", [ONES + BODY + LOSS, ONES + python_layer("Times") + LOSS])
def test_a_fork_can_use_a_solver_that_another_thread_is_running(text):
    solver, done = caffe.get_solver(solver_file(text, "base_lr: 0")), threading.Event()
    loss = solver.net.forward()["loss"].item()

    def train():
        while not done.is_set():
            solver.step(200)

    def use():
        solver.step(2)
        assert solver.net.forward()["loss"] == loss

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for _ in range(10):
                in_a_fork(use)
        finally:
            done.set()
        training.result()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_goes_on_with_the_batches_of_a_data_layer():
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open("db") as database, database.begin(write=True) as records:
        for label in range(100):
            datum = caffe.io.array_to_datum(np.zeros((1, 1, 1), np.uint8), label)
            records.put(b"%03d" % label, datum.SerializeToString())
    nets = [
        make_net("""layer { name: "in" type: "Data" top: "x" top: "label"
        data_param { source: "db" batch_size: 1 backend: LMDB } }""")
        for _ in range(2)
    ]
    nets[0].forward()

    def go_on():
        assert [nets[0].forward()["label"].item() for _ in range(80)] == list(range(1, 81))
        nets.clear()

    in_a_fork(go_on)
    go_on()


@pytest.mark.parametrize(
    "text, work",
    [
        (ONES + BODY, "solver.net.forward()"),
        (ONES + BODY, "solver.step(10**9)"),
        (ONES + BODY, "solver.add_callback(lambda: sum(range(999))); solver.step(10**9)"),
        (ONES + python_layer("Times"), "solver.step(10**9)"),
    ],
)
def test_a_program_may_end_while_a_daemon_thread_computes(text, work):
    solver_file(text + LOSS, "base_lr: 0")
    script = f"""import sys, threading, time, caffe
solver = caffe.get_solver("solver")
def work():
    while True:
        {work}
for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
sys.exit(7)"""
    for _ in range(3):
        ended = subprocess.run(
            [sys.executable, "-c", script], capture_output=True, timeout=PATIENCE, check=False
        )
        assert ended.returncode == 7, ended.stderr


def test_a_view_follows_its_blob_whichever_thread_calls():
    net = make_net()
    view = net.blobs["y"].data
    first = net.forward(x=X)["y"]
    assert first.tolist() == [[36], [196]]
    second = on_another_thread(lambda: net.forward(x=X / 2)["y"])
    assert view.tolist() == [[9], [49]]
    net.forward(x=0 * X)
    assert (view.tolist(), second.tolist()) == ([[0], [0]], [[9], [49]])


def test_threads_that_follow_each_other_keep_their_results():
    net = make_net()
    results = [on_another_thread(lambda k=k: net.forward(x=k * X)["y"]) for k in range(4)]
    assert [result[0, 0] for result in results] == [0, 36, 144, 324]


def test_a_signal_handler_sees_the_iterations_that_have_run():
    parameter = (
        'layer { name: "y" type: "Parameter" top: "y" parameter_param { shape { dim: 1 } } }'
    )
    solver = caffe.get_solver(solver_file(parameter + LOSS, "base_lr: 1"))

    def save_and_stop(*_):
        solver.snapshot()
        raise TimeoutError(solver.iter, -solver.net.params["y"][0].data[0])

    previous = signal.signal(signal.SIGVTALRM, save_and_stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
    with pytest.raises(TimeoutError) as stop:
        solver.step(10**7)
    signal.signal(signal.SIGVTALRM, previous)
    iteration, updates = stop.value.args
    assert iteration == updates == solver.iter
    assert Path(f"run_iter_{iteration}.solverstate").exists()
