"""How good predictions are: accuracy, average precision, and intersection over union."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
OVERLAPS = np.linspace(0.5, 0.95, 10)  # COCO's thresholds.


def ratio(part: Any, whole: Any) -> Array:
    """NaN where the whole is 0."""
    return np.asarray(part / np.where(whole > 0, whole, np.nan))


def confusion(truths: Array, guesses: Array, classes: int) -> Array:
    """A row for each true class, and a column for each predicted one."""
    cells = np.asarray(truths, np.int64) * classes + guesses
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def intersection_over_union(matrix: Array) -> Array:
    return ratio(matrix.diagonal(), matrix.sum(0) + matrix.sum(1) - matrix.diagonal())


def box_overlaps(found: Array, truths: Array, crowds: Array | bool = False) -> Array:
    """The intersection of each pair over their union; or with a crowd, over the box that is found."""
    ends = np.minimum(found[:, None, 2:], truths[:, 2:])
    shared = (ends - np.maximum(found[:, None, :2], truths[:, :2])).clip(0).prod(2)
    own = (found[:, 2:] - found[:, :2]).prod(1)[:, None]
    union = own + (truths[:, 2:] - truths[:, :2]).prod(1) - shared
    return np.nan_to_num(ratio(shared, np.where(crowds, own, union)))


class BoxScores:
    """Average precision as COCO defines it, for boxes of all sizes."""

    def __init__(self, classes: int) -> None:
        self.totals = np.zeros(classes, int)
        # By class: each detection's score, and at each threshold 1 if true, 0 if false, else NaN.
        self._rows: dict[int, list[Array]] = defaultdict(list)

    def add(self, label: int, found: Array, truths: Array, ignored: Array, crowds: Array) -> int:
        """Takes one picture's detections of a class, best first, as rows of score and box.

        Returns the boxes that are missed and the false detections, at scores and overlaps of 0.5.
        """
        found = found[:100]
        overlaps = box_overlaps(found[:, 1:], truths, crowds)
        results = np.zeros((len(found), len(OVERLAPS)))
        taken = np.zeros((len(OVERLAPS), len(truths)), bool)
        for i in np.flatnonzero(overlaps.max(1, initial=0) >= OVERLAPS[0]):
            fits = (overlaps[i] >= OVERLAPS[:, None]) & (~taken | crowds)
            # A box that counts goes before any that does not.
            best, hits = (fits * (overlaps[i] + ~ignored)).argmax(1), fits.any(1)
            taken[hits, best[hits]] = True
            results[i, hits] = np.where(ignored[best[hits]], np.nan, 1)
        self.totals[label] += (~ignored).sum()
        self._rows[label].append(np.c_[found[:, 0], results])
        shown = results[found[:, 0] >= 0.5, 0]
        return int((~ignored).sum() - (shown == 1).sum() + (shown == 0).sum())

    def precisions(self, label: int) -> Array:
        """For each threshold, the best precision at each recall of 0, 0.01, ... 1 or more."""
        if self.totals[label] == 0:
            return np.full((len(OVERLAPS), 101), np.nan)
        rows = np.concatenate(self._rows[label])
        curves = []
        for column in rows[np.argsort(-rows[:, 0], kind="stable"), 1:].T:
            true = np.cumsum(column[~np.isnan(column)])
            precision = np.r_[true / np.arange(1, len(true) + 1), 0]
            places = np.searchsorted(true / self.totals[label], np.linspace(0, 1, 101))
            curves.append(np.maximum.accumulate(precision[::-1])[::-1][places])
        return np.array(curves)


def mean(values: Sequence[float] | Array) -> float:
    """Of those that are not NaN."""
    known = np.asarray(values)[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan
