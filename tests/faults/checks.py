"""What each sort of case demands."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Iterator, Sequence

import project
from formats import all_finite
from harness import Box, Case, Failure, Process, Run, require
from project import NOTHING, Job, Step, create, resume, setting, snapshots, train, trained_until

FOREVER = 2_000_000_000
FINAL_NAME = re.compile(r"out/run_iter_\d+\.(caffemodel|solverstate)")


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise Failure(f"{name}: {failure}") from failure


def good_twin(box: Box, job: Job, given: Step = NOTHING) -> tuple[Run, object]:
    with stage("good twin"):
        return job.succeed(create(box.inner("twin"), given))


def variant(box: Box, job: Job, given: Step, change: Step | Job) -> tuple[Box, Job]:
    """The twin's project and command, one of which `change` alters."""
    if isinstance(change, Job):
        return create(box.inner("case"), given), change
    return create(box.inner("case"), given, change), job


def check_refusal(
    box: Box,
    run: Run,
    before: dict[str, bytes | None],
    words: Sequence[str],
    usual: Sequence[str] = (),
) -> None:
    """A clean exit, a message with the words, and no change to the folder except whole new snapshots."""
    after = box.contents()
    new = sorted(name for name in after if name not in before and not FINAL_NAME.fullmatch(name))
    damaged = sorted(name for name in before if name not in after or after[name] != before[name])
    problems = [] if run.status in (1, 2) else [run.ending]
    if lacking := run.lacks(words, usual):
        problems.append(f"the message does not name {', '.join(lacking)}")
    if new:
        problems.append(f"left {new[0]} behind")
    if damaged:
        problems.append(f"damaged {damaged[0]}")
    require(not problems, "; ".join(problems) + run.quote)
    if after != before:
        project.check_snapshots(box)


def refuse(
    name: str,
    job: Job,
    change: Step | Job,
    *words: str,
    given: Step = NOTHING,
    may_cope: bool = False,
) -> Case:
    """The job succeeds, and is refused after the change. With `may_cope`, the twin's result also passes."""

    def check(outer: Box) -> None:
        twin, expected = good_twin(outer, job, given)
        box, bad = variant(outer, job, given, change)
        before = box.contents()
        run = bad.run(box)
        if may_cope and run.status == 0:
            require(
                bad.result(box, run) == expected,
                "exit status 0 with a result that differs from the good twin's",
            )
        else:
            check_refusal(box, run, before, words, twin.message)

    return Case("REFUSE", name, check)


def same(
    name: str, job: Job, change: Step | Job, *, given: Step = NOTHING, expect: object = None
) -> Case:
    """The job gives one result before and after the change; `expect`, if it is known."""

    def check(outer: Box) -> None:
        _, clean = good_twin(outer, job, given)
        require(expect is None or clean == expect, "good twin: its result is wrong")
        box, odd = variant(outer, job, given, change)
        run, result = odd.succeed(box)
        if isinstance(result, list) and isinstance(clean, list):
            require(
                len(result) == len(clean),
                f"exit status 0 with {len(result)} of {len(clean)} records{run.quote}",
            )
        require(result == clean, f"exit status 0 with a different result{run.quote}")

    return Case("SAME", name, check)


def same_records(name: str, change: Step | Job) -> Case:
    """convert_imageset still stores the project's images and labels."""
    return same(name, project.convert(), change, expect=project.RECORDS)


def not_silent(name: str, job: Job, change: Step, *words: str, given: Step = NOTHING) -> Case:
    """Caffe goes on after this change and some users rely on that: a warning will do, and so will a refusal."""

    def check(outer: Box) -> None:
        twin, _ = good_twin(outer, job, given)
        box, _ = variant(outer, job, given, change)
        before = box.contents()
        run = job.run(box)
        if run.status != 0:
            check_refusal(box, run, before, words, twin.message)
            return
        job.result(box, run)
        lacking = run.lacks(words, twin.message)
        require(not lacking, f"exit status 0 and no warning names {', '.join(lacking)}{run.quote}")

    return Case("SAFE", name, check)


def exact_resume(name: str, *changes: Step, stops: Sequence[int] = (5,)) -> Case:
    """Training that stops and resumes at these iterations ends with the bits of an unbroken run."""

    def check(outer: Box) -> None:
        _, unbroken = good_twin(outer, train(), project.steps(*changes))
        box, job = create(outer.inner("case"), *changes), train()
        for stop in stops:
            trained_until(stop, job)(box)
            job = resume(stop)
        # A run that quietly starts over would match too, so tell the two apart by the snapshots that it takes.
        setting("snapshot", 1)(box)
        _, resumed = job.succeed(box)
        require(snapshots(box, "caffemodel")[0] == stops[0], "the resumed run started over")
        require(resumed == unbroken, "the resumed run's weights differ from the unbroken run's")

    return Case("SAFE", name, check)


@contextlib.contextmanager
def training(box: Box, *flags: str) -> Iterator[Process]:
    """An endless training run that is past its first iterations."""
    setting("max_iter", FOREVER)(box)
    with box.start(train(*flags).argv) as process:
        if not process.runs_until(
            lambda: re.search(r"Iteration [1-9]", process.output), "an 'Iteration N' log line"
        ):
            run = process.finish()
            raise Failure(f"training ended by itself: {run.ending}{run.quote}")
        yield process


def interrupt(box: Box, number: signal.Signals) -> int:
    """Signals a training run, which must take a snapshot and stop. Returns the snapshot's iteration."""
    with training(box) as process:
        process.send(number)
        run = process.finish()
    states = snapshots(box, "solverstate")
    require(states, f"{run.ending}, with no snapshot")
    require(
        run.status == 0 or (number == signal.SIGTERM and run.status in (-number, 128 + number)),
        run.ending,
    )
    project.check_snapshots(box)
    return states[-1]


def check_resumable(box: Box, iteration: int) -> object:
    """Trains three iterations on from the snapshot, and returns the weights."""
    with stage(f"resuming from iteration {iteration}"):
        setting("max_iter", iteration + 3)(box)
        resume(iteration).succeed(box)
        return project.weights_at(box, iteration + 3)


def stops_on_nan(name: str, change: Step, *, given: Step = NOTHING) -> Case:
    """Training that diverges stops, says so and when, and saves no NaN weights under a final name."""

    def check(outer: Box) -> None:
        twin, _ = good_twin(outer, train(), given)
        box = create(
            outer.inner("case"), given, change, setting("max_iter", 600), setting("snapshot", 300)
        )
        before = box.contents()
        check_refusal(
            box, train().run(box), before, ["nan|inf|finite|diverg", "iter"], twin.message
        )
        for iteration in snapshots(box, "caffemodel"):
            blobs = [
                data for blobs in project.weights_at(box, iteration).values() for data in blobs
            ]
            require(
                all(map(all_finite, blobs)),
                f"the snapshot of iteration {iteration} holds NaN or infinity",
            )

    return Case("SAFE", name, check)
