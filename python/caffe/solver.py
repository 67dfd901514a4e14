"""Solvers."""

import os
import warnings
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

from . import _caffe
from .net import Net, Path, weakly


class Solver:
    """Trains by the rule that the file's `type` names. A subclass decides the rule itself."""

    _rule = ""

    def __init__(self, file: Path) -> None:
        self._native = _caffe.NativeSolver(os.fspath(file), self._rule)
        self._callbacks: list[object] = []
        self.net = Net._of(self._native.net())
        self.test_nets = [Net._of(net) for net in self._native.test_nets()]

    @property
    def iter(self) -> int:
        return self._native.iter()

    @cached_property
    def param(self) -> Any:
        """A copy of the SolverParameter. Of its fields, only base_lr can be set."""
        from .proto import caffe_pb2

        self._settings = caffe_pb2.SolverParameter.FromString(self._native.param())
        return caffe_pb2.SolverParameter.FromString(self._native.param())

    def _follow_param(self) -> None:
        if "param" not in vars(self) or self.param == self._settings:
            return
        self._native.set_base_lr(self.param.base_lr)
        self._settings.base_lr = self.param.base_lr
        if any(
            getattr(self._settings, field.name) != value for field, value in self.param.ListFields()
        ):
            warnings.warn(
                "of solver.param, only base_lr can be set; change the rest in the file",
                stacklevel=3,
            )
        self._settings.CopyFrom(self.param)

    @property
    def lr(self) -> float:
        """The rate of the next update."""
        self._follow_param()
        return self._native.rate()

    def apply_update(self) -> None:
        """Ends an iteration whose passes were run by hand: updates the weights from the diffs."""
        self._follow_param()
        self._native.apply_update()

    def step(self, iterations: int) -> None:
        """Trains, with none of the work that solve() does at the end."""
        self._follow_param()
        self._native.step(iterations)

    def solve(self, resume_file: Path | None = None) -> None:
        """Trains to max_iter, and ends with a snapshot and a test."""
        if resume_file is not None:
            self.restore(resume_file)
        self._follow_param()
        self._native.solve()

    def restore(self, state_file: Path) -> None:
        self._native.restore(os.fspath(state_file))

    def snapshot(self) -> None:
        self._native.snapshot()

    def share_weights(self, net: Net) -> None:
        """Makes that net use the training net's parameters."""
        net.share_with(self.net)

    def add_callback(
        self,
        on_start: "Callable[[], object] | NCCL",
        on_gradients_ready: Callable[[], object] = lambda: None,
    ) -> None:
        """In each iteration: before the passes, and between them and the update."""
        if isinstance(on_start, NCCL):  # Scripts add it, but it is part of the step already.
            return

        def then_follow_param(callback: Callable[[], object]) -> Callable[[], None]:
            def call() -> None:
                callback()
                if alive := solver():
                    alive._follow_param()

            return weakly(call, self._callbacks)

        solver = weakref.ref(self)
        self._native.add_callback(
            then_follow_param(on_start), then_follow_param(on_gradients_ready)
        )


class SGDSolver(Solver):
    _rule = "SGD"


class NesterovSolver(Solver):
    _rule = "Nesterov"


class AdaGradSolver(Solver):
    _rule = "AdaGrad"


class RMSPropSolver(Solver):
    _rule = "RMSProp"


class AdaDeltaSolver(Solver):
    _rule = "AdaDelta"


class AdamSolver(Solver):
    _rule = "Adam"


class AdamWSolver(Solver):
    _rule = "AdamW"


def get_solver(file: Path) -> Solver:
    """The solver of the class that the file's `type` names."""
    solver = Solver(file)
    rule = solver._native.type()
    solver.__class__ = next((c for c in Solver.__subclasses__() if c._rule == rule), Solver)
    return solver


# Several GPUs, with a process for each.


def has_nccl() -> bool:
    return _caffe.has_nccl()


def solver_count() -> int:
    return _caffe.solver_count()


def solver_rank() -> int:
    return _caffe.solver_rank()


def set_solver_count(count: int) -> None:
    _caffe.set_solver_count(count)


def set_solver_rank(rank: int) -> None:
    _caffe.set_solver_rank(rank)


def set_multiprocess(on: bool) -> None:
    """Makes no difference: each rank is always a process."""


class NCCL:
    """Joins a solver to those of the other ranks, which all pass the same new_uid()."""

    def __init__(self, solver: Solver, uid: bytes) -> None:
        solver._native.join(solver_rank(), solver_count(), uid)

    @staticmethod
    def new_uid() -> bytes:
        return _caffe.new_nccl_id()

    def bcast(self) -> None:
        """Has nothing to do: the first step gives every rank the weights of rank 0."""
