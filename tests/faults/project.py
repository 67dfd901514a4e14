"""The small, valid project that every case starts from, the commands run on it, and the steps that change it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import formats
from formats import Datum, Weights
from harness import Box, Failure, Run, require

T = TypeVar("T")
Step = Callable[[Box], None]

NET, SOLVER, LIST = "net.prototxt", "solver.prototxt", "list.txt"
DB, NEW_DB, MODEL, MEAN = "train_db", "new_db", "start.caffemodel", "mean.binaryproto"

# 23 images, so that batches of 4 never line up with an epoch.
IMAGES = [formats.noise(seed) for seed in range(23)]
NAMES = [f"pic{index:02}.png" for index in range(len(IMAGES))]
LABELS = [(index + 1) % 3 for index in range(len(IMAGES))]
RECORDS = [Datum.of(image, label) for image, label in zip(IMAGES, LABELS)]
SHAPES: dict[str, list[tuple[int, ...]]] = {
    "conv_a": [(4, 3, 3, 3), (4,)],
    "fc_out": [(3, 36), (3,)],
}

DB_SOURCE = 'data_param { source: "train_db" backend: LMDB batch_size: 4 }'
NET_TEXT = f"""name: "tiny"
layer {{
  name: "feed" type: "Data" top: "data" top: "label"
  transform_param {{ scale: 0.0039 }}
  {DB_SOURCE}
}}
layer {{
  name: "conv_a" type: "Convolution" bottom: "data" top: "edges"
  convolution_param {{ num_output: 4 kernel_size: 3 weight_filler {{ type: "xavier" }} }}
}}
layer {{ name: "relu_a" type: "ReLU" bottom: "edges" top: "edges" }}
layer {{
  name: "pool_a" type: "Pooling" bottom: "edges" top: "pooled"
  pooling_param {{ pool: MAX kernel_size: 2 stride: 2 }}
}}
# more layers
layer {{
  name: "fc_out" type: "InnerProduct" bottom: "pooled" top: "scores"
  inner_product_param {{ num_output: 3 weight_filler {{ type: "gaussian" std: 0.1 }} }}
}}
layer {{ name: "xent" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }}
"""
SOLVER_TEXT = """net: "net.prototxt"
solver_mode: CPU
random_seed: 7
max_iter: 12
display: 50
snapshot_prefix: "out/run"
lr_policy: "fixed"
momentum: 0.9
base_lr: 0.01
"""


def list_text(line: str = "{name} {label}\n", names: Sequence[str] = NAMES) -> str:
    return "".join(line.format(name=name, label=label) for name, label in zip(names, LABELS))


def create(box: Box, *changes: Step) -> Box:
    box.write(NET, NET_TEXT)
    box.write(SOLVER, SOLVER_TEXT)
    box.write(LIST, list_text())
    box.write(MODEL, formats.caffemodel(SHAPES))
    for name, image in zip(NAMES, IMAGES):
        box.write(f"images/{name}", formats.png(image))
    (box / "out").mkdir()
    steps(database(RECORDS), *changes)(box)
    return box


# Results


def parse(box: Box, name: str, reader: Callable[[bytes], T]) -> T:
    try:
        return reader(box.read(name))
    except formats.Malformed as error:
        raise Failure(f"{name} is corrupt: {error}") from error


def snapshot(iteration: int, suffix: str) -> str:
    return f"out/run_iter_{iteration}.{suffix}"


def snapshots(box: Box, suffix: str) -> list[int]:
    """The iterations that have a file under its final name."""
    matches = (
        re.fullmatch(rf"run_iter_(\d+)\.{suffix}", path.name) for path in (box / "out").glob("*")
    )
    return sorted(int(match[1]) for match in matches if match)


def weights_at(box: Box, iteration: int) -> Weights:
    weights = parse(box, snapshot(iteration, "caffemodel"), formats.read_caffemodel)
    require(len(weights) >= 2, f"{snapshot(iteration, 'caffemodel')} is corrupt: it lacks layers")
    return weights


def check_snapshots(box: Box) -> None:
    """Every snapshot file under a final name is whole, and every solver state has its weights."""
    for iteration in snapshots(box, "caffemodel"):
        weights_at(box, iteration)
    for iteration in snapshots(box, "solverstate"):
        name = snapshot(iteration, "solverstate")
        blobs = sum(map(len, weights_at(box, iteration).values()))
        require(
            len(parse(box, name, formats.read_history)) >= blobs,
            f"{name} is corrupt: it lacks history",
        )


def last_weights(box: Box, _: Run) -> Weights:
    iterations = snapshots(box, "caffemodel")
    require(iterations, "no snapshot was written")
    return weights_at(box, iterations[-1])


def reported_loss(_: Box, run: Run) -> str:
    losses = re.findall(r"\bloss = (\d[\d.e+-]*)", run.output)
    require(losses, "no loss was reported")
    return str(losses[-1])


def stored_records(box: Box, _: Run) -> list[Datum]:
    records = parse(
        box, f"{NEW_DB}/data.mdb", lambda data: list(map(Datum.parse, formats.read_lmdb(data)))
    )
    require(records, "the database is empty")
    return records


def stored_mean(box: Box, _: Run) -> bytes:
    mean = parse(box, MEAN, lambda data: formats.blob_data(formats.Message(data)))
    require(mean, "the mean is empty")
    return mean


# Commands


@dataclass(frozen=True)
class Job:
    """A command, and how to read what it produced."""

    argv: tuple[str, ...]
    result: Callable[[Box, Run], object]
    file_limit: int | None = None

    def run(self, box: Box) -> Run:
        return box.run(self.argv, self.file_limit)

    def succeed(self, box: Box) -> tuple[Run, object]:
        run = self.run(box)
        require(run.status == 0, run.ending + run.quote)
        try:
            return run, self.result(box, run)
        except Failure as failure:
            raise Failure(f"{run.ending}, but {failure}{run.quote}") from failure


def train(*flags: str, solver: str = SOLVER) -> Job:
    return Job(("caffe", "train", f"--solver={solver}", *flags), last_weights)


def resume(iteration: int) -> Job:
    return train(f"--snapshot={snapshot(iteration, 'solverstate')}")


def score(model: str = NET, weights: str = MODEL) -> Job:
    return Job(
        ("caffe", "test", f"--model={model}", f"--weights={weights}", "--iterations=6"),
        reported_loss,
    )


def convert(*flags: str, root: str = "images/", listing: str = LIST) -> Job:
    return Job(("convert_imageset", *flags, root, listing, NEW_DB), stored_records)


def mean(source: str = DB, target: str = MEAN) -> Job:
    return Job(("compute_image_mean", source, target), stored_mean)


# Steps


def steps(*changes: Step) -> Step:
    def step(box: Box) -> None:
        for change in changes:
            change(box)

    return step


NOTHING = steps()


def write(name: str, content: str | bytes) -> Step:
    return lambda box: box.write(name, content)


def rewrite(name: str, change: Callable[[bytes], bytes]) -> Step:
    return lambda box: box.write(name, change(box.read(name)))


def edit(name: str, old: str, new: str) -> Step:
    def change(data: bytes) -> bytes:
        assert old.encode() in data, f"{name} does not contain {old}"
        return data.replace(old.encode(), new.encode())

    return rewrite(name, change)


def truncate(name: str, share: float) -> Step:
    return rewrite(name, lambda data: data[: int(len(data) * share)])


def remove(name: str) -> Step:
    return lambda box: (box / name).unlink()


def move(old: str, new: str) -> Step:
    def step(box: Box) -> None:
        (box / new).parent.mkdir(parents=True, exist_ok=True)
        (box / old).rename(box / new)

    return step


def done(job: Job) -> Step:
    def step(box: Box) -> None:
        job.succeed(box)

    return step


def setting(name: str, value: object) -> Step:
    """Sets a field of the solver. Strings need their quotes."""
    old_line = re.compile(rf"^{name}:.*\n".encode(), re.MULTILINE)
    return rewrite(SOLVER, lambda data: old_line.sub(b"", data) + f"{name}: {value}\n".encode())


def layer(text: str) -> Step:
    """Adds a layer between pool_a and fc_out."""
    return edit(NET, "# more layers", f"layer {{ {text} }}\n# more layers")


def database(values: Sequence[Datum | bytes]) -> Step:
    keys = [f"{index:08}_{name}" for index, name in enumerate(NAMES)]
    records = {
        key: value.serialize() if isinstance(value, Datum) else value
        for key, value in zip(keys, values)
    }
    return write(f"{DB}/data.mdb", formats.lmdb(records))


def record(index: int, value: Datum | bytes) -> Step:
    return database([*RECORDS[:index], value, *RECORDS[index + 1 :]])


def image_files(files: dict[str, bytes]) -> Step:
    """Writes these images and a list of only them."""
    pictures = [write(f"images/{name}", data) for name, data in files.items()]
    return steps(*pictures, write(LIST, list_text(names=list(files))))


def image_data(options: str = "", root: str = "images/") -> Step:
    """Makes the net read the list of images instead of the database."""
    source = (
        f'image_data_param {{ source: "{LIST}" root_folder: "{root}" batch_size: 4 {options} }}'
    )
    return steps(edit(NET, 'type: "Data"', 'type: "ImageData"'), edit(NET, DB_SOURCE, source))


def trained_until(iteration: int, job: Job | None = None) -> Step:
    """Trains that far, leaving a snapshot and a solver that is set to go on to iteration 12."""
    return steps(setting("max_iter", iteration), done(job or train()), setting("max_iter", 12))
