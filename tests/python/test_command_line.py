"""Help, flags, and what the programs show on a terminal and elsewhere."""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from conftest import BUILD, HERE
from PIL import Image

import caffe

# The loss is w, which falls by 1 a step.
NET = """layer { name: 'w' type: 'Parameter' top: 'w' parameter_param { shape { dim: 1 } } }
         layer { name: 'copy' type: 'Power' bottom: 'w' top: 'loss' loss_weight: 1 }"""
DEPLOY = """layer { name: 'x' type: 'Input' top: 'x' input_param { shape { dim: [1, 3, 4, 4] } } %s }
            layer { name: 'fc' type: 'InnerProduct' bottom: 'x' top: 'fc'
                    inner_product_param { num_output: 2 } }"""
GLOG_LINE = r"[IWE]\d{4} [\d:.]+ +\d+ \S+\] "
FOREVER = 2_000_000_000


def write_solver(iterations, more="", name="solver"):
    text = f"net: 'net' base_lr: 1 lr_policy: 'fixed' max_iter: {iterations} {more}"
    Path(name).write_text(text)


def write_deploy(transform=""):
    Path("deploy").write_text(DEPLOY % transform)
    caffe.Net("deploy", caffe.TEST).save("weights")


@pytest.fixture(autouse=True)
def files(scratch, monkeypatch):
    monkeypatch.delenv("GLOG_minloglevel")
    monkeypatch.setenv("GLOG_log_dir", os.getcwd())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("DOPPIO_PYTHON", sys.executable)
    monkeypatch.setenv("PATH", f"{BUILD / 'tools'}:{os.environ['PATH']}")
    Path("net").write_text(NET)
    write_solver(8, "display: 4 test_iter: 1 test_interval: 8 keep_best: 'loss'")


def run(command, status=0):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done


class Screen:
    """The rows of a terminal that knows what a progress bar needs, and refuses other codes."""

    def __init__(self, master):
        self.master, self.bytes = master, b""

    def read(self):
        """Waits for output, and takes all that there is. Returns False at its end."""
        assert select.select([self.master], [], [], 60)[0]
        with suppress(OSError):
            while select.select([self.master], [], [], 0.01)[0]:
                self.bytes += os.read(self.master, 65536)
            return True
        return False

    def rows(self):
        rows, column = [""], 0
        for part in re.findall(r"\033\[\??\d*\w|[\r\n]|[^\033\r\n]+", self.bytes.decode()):
            if part == "\n":
                rows.append("")
            elif part == "\r":
                column = 0
            elif part == "\033[K":
                rows[-1] = rows[-1][:column]
            elif part not in ("\033[?7l", "\033[?7h"):
                assert "\033" not in part
                rows[-1] = rows[-1][:column] + part + rows[-1][column + len(part) :]
                column += len(part)
        return rows

    def last_rows(self):
        while self.read():
            pass
        return self.rows()


@contextmanager
def terminal(command):
    master, line = pty.openpty()
    with subprocess.Popen(f"exec {command}", shell=True, stdout=line, stderr=line) as job:
        os.close(line)
        try:
            yield job, Screen(master)
        finally:
            job.kill()
    os.close(master)


def shown(command):
    with terminal(command) as (_, screen):
        return [row for row in screen.last_rows() if row and not row.startswith("Using ")]


def test_every_command_has_help_in_one_style():
    top = run("caffe").stdout
    assert top == run("caffe -h").stdout == run("caffe help").stdout == run("caffe --help").stdout
    commands = re.findall(r"^  (\w+)  +[A-Z]", top, re.MULTILINE)
    assert {"train", "test", "time", "classify", "export", "zoo"} <= set(commands)
    for name in commands:
        page = run(f"caffe help {name}").stdout
        assert page.startswith(f"Usage: caffe {name} ")
        example = re.search(rf"\n\nExample:\n((?:  caffe {name} .*\n)+)", page)[1]
        flags = re.findall(r"^  (--[\w-]+)\S*  +\S", page, re.MULTILINE)
        assert set(re.findall(r"--[\w-]+", example)) <= set(flags), name
    for name in ("train", "plot"):
        assert run(f"caffe {name} -h").stdout == run(f"caffe help {name}").stdout
    assert "--iterations" not in run("caffe train --help").stdout
    assert "\n  --resize_width=N " in run("convert_imageset -h").stdout


def test_the_version_is_caffes_and_names_doppio():
    first, second = run("caffe --version").stdout.splitlines()
    assert first == "caffe version 1.0.0"
    assert "Doppio" in second


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("caffe trian", 'no command "trian"; did you mean "train"?'),
        ("caffe help exprot", 'did you mean "export"?'),
        ("caffe xyzzy", "`caffe help` lists them"),
        ("caffe train -slover solver", 'no flag --slover; did you mean "--solver"?'),
        ("caffe train --solver=solver --xyzzy", "`caffe help train` lists them"),
        ("caffe train --solver=solver --iterations=50", "set max_iter in the solver"),
        ("caffe time --model=net --top=1", "--top is a flag of classify, and time does not use it"),
        ("caffe time --model=net --weights=none", "none"),
        ("caffe --gpu=0 plot log", "write the command before its flags"),
        ("caffe export --modle=net", 'no flag --modle; did you mean "--model"?'),
        ("caffe zoo get", "name the model"),
        ("convert_imageset --grey a b", 'did you mean "--gray"?'),
    ],
)
def test_a_mistake_gets_advice(command, message):
    assert message in run(command, 1).stderr


def test_flags_take_every_form_of_gflags():
    Path("flags").write_text("--solver=solver\n")
    run("caffe -solver solver train --nodeterministic --log_dir . -sigint-effect=none")
    run("caffe train --flagfile=flags --undefok=other --other=1")


@pytest.mark.parametrize(
    ("words", "choices"),
    [
        ("caffe t", ["train", "test", "time"]),
        ("caffe help pl", ["plot"]),
        (
            "caffe train --s",
            ["--solver=", "--snapshot=", "--sigint_effect=", "--sighup_effect=", "--stage="],
        ),
        ("caffe plot --", ["--output="]),
        ("caffe plot so", []),
    ],
)
def test_bash_completes_commands_and_their_flags(words, choices):
    script = f"""source {shlex.quote(str(HERE.parents[1] / "tools/caffe.bash"))}
        COMP_WORDS=({words}) COMP_CWORD={words.count(" ")}
        _caffe caffe {words.split()[-1]}; echo ${{COMPREPLY[@]}}"""
    assert run(f"bash -c {shlex.quote(script)}").stdout.split() == choices


def test_the_bar_stays_on_the_screen_and_a_stop_says_how_to_resume():
    write_solver(FOREVER, name="my solver")
    Path("flags").write_text("--threads=1\n")
    with terminal("caffe train --solver='my solver' --flagfile=flags") as (job, screen):
        while b" left" not in screen.bytes:
            assert screen.read()
        for _ in range(3):
            bar = rf"Training \[-{{20}}\] \d+/{FOREVER}, \d+ iter/s, \d+:\d\d:\d\d left"
            assert re.fullmatch(bar, screen.rows()[-1])
            screen.read()
        job.send_signal(signal.SIGINT)
        *log, stop, resume, end = screen.last_rows()
    assert "left" not in "".join(log) + end
    iteration = int(re.fullmatch(r"Stopped at iteration (\d+)\. To resume:", stop)[1])
    state = f"my solver_iter_{iteration}.solverstate"
    assert resume == f"  caffe train --solver='my solver' --threads=1 --snapshot='{state}'"
    write_solver(iteration + 1, name="my solver")
    assert f"Finished at iteration {iteration + 1}." in run(resume).stdout


def test_training_on_a_terminal_is_brief_and_says_what_it_saved():
    rows = shown("caffe train --solver=solver")
    assert [row for row in rows if not row.startswith("Snapshotting to")] == [
        "Iteration 0, test: loss 0",
        "Iteration 0, train: loss 0, lr 1",
        "Iteration 4, train: loss -4, lr 1",
        "Iteration 8, train: loss -8",
        "Iteration 8, test: loss -8",
        "Finished at iteration 8.",
        "Weights: solver_iter_8.caffemodel",
        "  Iteration 8, test: loss -8",
        "Best weights: solver_best.caffemodel",
        "  Iteration 8, test: loss -8",
    ]
    assert "] Setting up copy" in Path("caffe.INFO").read_text()


def test_a_log_that_is_redirected_or_asked_for_is_caffes():
    train = "caffe train --solver=solver"
    for rows in (run(f"{train} 2>&1").stdout.splitlines(), shown(f"{train} --alsologtostderr")):
        assert all(re.match(GLOG_LINE, row) for row in rows)
        assert any(row.endswith("] Setting up copy") for row in rows)
        assert rows[-1].endswith("] Optimization Done.")


def test_results_go_to_the_standard_output_once():
    run("caffe train --solver=solver")
    test = "caffe test --model=net --weights=solver_iter_8.caffemodel"
    result = "loss = -8 (* 1 = -8 loss)"
    assert run(test).stdout == result + "\n"
    assert run(test + " 2>&1").stdout.count(result) == 1
    assert shown(test) == ["Running for 50 iterations.", result]
    assert "\nAverage Forward pass: " in run("caffe time --model=net").stdout


def test_a_terminal_gets_errors_without_a_prefix_or_control_codes():
    assert shown("caffe train") == ["caffe train: this command needs --solver=FILE"]
    assert r"\x1B[2J" in shown("caffe train --solver=solver --gpu='\033[2J'")[0]


def test_a_net_with_nothing_to_score_says_so():
    write_deploy()
    done = run("caffe test --model=deploy --weights=weights")
    assert "deploy has nothing to score: it has no data layer" in done.stderr
    assert done.stdout == ""
    Path("deploy").write_text(
        DEPLOY.replace("Input", "DummyData").replace("input", "dummy_data") % ""
    )
    assert "no Accuracy or loss" in run("caffe test --model=deploy --weights=weights").stderr


@pytest.mark.parametrize(
    ("transform", "steps"),
    [
        ("", "resize to 4 x 4; B, G, R of 0 to 255; no mean or scale"),
        (
            "transform_param { resize: 6 crop_size: 4 mean_value: [1, 2, 3] scale: 0.5 }",
            (
                "resize the shorter side to 6; crop the central 4 x 4; B, G, R of 0 to 255; "
                "subtract 1, 2, 3; multiply by 0.5"
            ),
        ),
    ],
)
def test_classify_names_its_preprocessing(transform, steps):
    write_deploy(transform)
    Image.new("RGB", (9, 7)).save("a.png")
    rows = shown("caffe classify --model=deploy --weights=weights a.png")
    assert rows[-4:-2] == [f"Preprocessing: {steps}", "a.png"]
    assert len(rows) == (4 if transform else 5)  # A warning says that the file has none.


def test_names_with_control_characters_stay_text():
    Path("net").write_text(NET.replace("copy", r"a\033[2J\n\302\233b"))
    assert "\n" + r"a\x1B[2J\x0A\x9Bb  Power" in run("caffe summary --model=net").stdout


@pytest.mark.parametrize(
    ("asking", "is_logged"),
    [("", False), ("caffe.init_log()", True)],
)
def test_python_loads_nets_quietly_unless_asked(asking, is_logged):
    write_deploy()
    Path("script.py").write_text(
        f"import caffe\n{asking}\ncaffe.Net('deploy', 'weights', caffe.TEST)"
    )
    log = run(f"{sys.executable} script.py").stderr
    assert "Setting up fc" in log if is_logged else log == ""
    assert "Setting up fc" in run(f"GLOG_minloglevel=0 {sys.executable} script.py").stderr


def test_python_still_logs_training_and_warnings():
    Path("script.py").write_text("import caffe\ncaffe.get_solver('solver').step(1)")
    log = run(f"{sys.executable} script.py").stderr
    assert "Iteration 0, lr = 1" in log
    assert "Setting up" not in log
    Path("net").write_text(NET.replace("loss_weight: 1", ""))
    write_solver(1)
    assert re.search(r"^W\d{4} .* no loss", run(f"{sys.executable} script.py").stderr, re.MULTILINE)
