"""Fits for many l1 penalties, each from the one before, and cross-validation among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import scipy
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import check_count, check_positive
from jaxroot.core.control import Driver
from jaxroot.core.pytrees import Layout
from jaxroot.core.region import Region
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.sparse import CSR
from jaxroot.equations.model import Shrinkable, split_l1
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.solving.constrained import Optima, constrained
from jaxroot.solving.messages import explain
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.solution import DataError, SolveError, solution_of
from jaxroot.solving.stochastic.checking import mean_loss


@dataclass(frozen=True, eq=False, repr=False)
class LassoPath:
    """Checked fits, from the largest penalty to the smallest. `path[k]` is the θ of one.

    Attributes:
        l1: The penalties.
        thetas: A SciPy sparse array with a flat θ in each row.
        kept: How many penalised parameters are not zero in each fit.
        loss: With `folds`, the mean loss on held-out rows for each penalty.
        stderr: The standard error of that loss, from its spread over the folds.
        names: The parameters' names.
    """

    l1: np.ndarray
    thetas: CSR
    kept: np.ndarray
    names: Sequence[str]
    _layout: Layout
    loss: Array | None = None
    stderr: Array | None = None
    _notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.l1)

    def __getitem__(self, index: int) -> PyTree:
        return self._layout.unflatten(self.thetas[[range(len(self))[index]]].toarray()[0])

    @property
    def best(self) -> int:
        """The place of the least held-out loss."""
        return int(np.argmin(self._held_out[0]))

    @property
    def simplest(self) -> int:
        """The place of the largest penalty whose loss is within a standard error of the least."""
        loss, stderr = self._held_out
        return int(np.argmax(loss <= loss[self.best] + stderr[self.best]))

    @property
    def _held_out(self) -> tuple[Array, Array]:
        if self.loss is None or self.stderr is None:
            raise ValueError("To choose a penalty, cross-validate: pass `folds=5` to lasso_path.")
        return self.loss, self.stderr

    def __repr__(self) -> str:
        text = (
            f"LassoPath of {len(self)} penalties from {self.l1[0]:.3g} to {self.l1[-1]:.3g}, which "
            f"keep from {self.kept[0]:,} to {self.kept[-1]:,} slopes."
        )
        if self.loss is not None:
            text += f" The best, {self.l1[self.best]:.3g}, keeps {self.kept[self.best]:,}."
        return " ".join([text, *self._notes])


@precisely
def lasso_path(
    model: Any,
    data: PyTree,
    l1: int | Sequence[float],
    *,
    ratio: float | None,
    folds: ArrayLike | None,
    seed: int,
    bounds: PyTree,
    tol: float | None,
    mesh: Mesh | None,
) -> LassoPath:
    """The public `lasso_path`, on data as `solve` takes it."""
    check_positive(tol, "tol")
    given = _checked_penalties(l1, ratio)
    if not isinstance(model, Shrinkable):
        raise TypeError("`lasso_path` needs a built-in regression, such as models.logistic().")
    if split_l1(model)[1] is not None:
        raise ValueError("Give the penalties to `lasso_path`, and leave the model's `l1` out.")
    setup, method = constrained(set_up(model.without_l1(), data, None, mesh), None, bounds, 1.0)
    problem, slopes = setup.problem, model.slopes(setup.layout)
    if problem.driver is Driver.TRACED:
        raise TypeError(
            "A path is a sparse array, whose size is not known beforehand, so cannot be traced. "
            "Map `solve` over `l1` instead."
        )
    if not problem.equation.has_loss:
        raise ValueError(
            "`lasso_path` needs a loss. Give a robust model's `scale=` as a number; or call "
            "`solve` for each `l1`, with the last solution as theta0."
        )
    held_out = None if folds is None else _read_folds(setup, folds, seed)

    def run(problem: Problem) -> LassoPath:
        fits = _Fits(setup, method, problem, tol)
        l1s = fits.spaced(l1, ratio) if given is None else given  # type: ignore[arg-type]
        found = [_sparse(theta) for theta in fits.along(l1s)]
        thetas = scipy.sparse.vstack(found, format="csr")
        kept, thetas = np.diff(thetas[:, slopes].indptr), thetas.astype(setup.layout.dtype)
        path = LassoPath(l1s, thetas, kept, setup.names, setup.layout)
        return path if held_out is None else _validated(path, fits, held_out)

    return enter(run, problem)


class _Fits:
    """Along the penalties, on the rows of one `problem`."""

    def __init__(
        self, setup: Setup, method: Any, problem: Problem, tol: float | None, where: str = ""
    ) -> None:
        self.setup, self.method, self.tol, self.where = setup, method, tol, where
        self.unit: Region = problem.region  # for l1 = 1
        self.scale = np.asarray(self.unit.l1)
        self.problem, self.optima = problem, Optima(problem, method)
        least = self.unit.clip(0 * setup.theta)
        lower, upper = (np.where(self.scale > 0, least, side) for side in self.unit[:2])
        self.empty = self._fit(Region(lower, upper, self.unit.l1), setup.theta, None, "no slopes")

    def spaced(self, count: int, ratio: float | None) -> np.ndarray:
        """From the least penalty that keeps no slope."""
        means, penalised = self.optima.measure(self.empty), self.scale > 0
        urges = np.abs(self.unit._replace(l1=None).descent(self.empty, means.value))
        if not (largest := np.max(urges[penalised] / self.scale[penalised])) > 0:
            raise ValueError("No column is related to y, so every penalty gives the same fit.")
        ratio = ratio or (0.01 if means.n < len(self.empty) else 0.001)
        return float(largest) * np.geomspace(1, ratio, count)

    def along(self, l1s: np.ndarray) -> Iterator[Array]:
        theta = self.empty
        for l1 in l1s.tolist():
            region = self.unit._replace(l1=l1 * self.scale)
            yield (theta := self._fit(region, theta, self.tol, f"l1={l1:.3g}"))

    def _fit(self, region: Region, start: Array, tol: float | None, what: str) -> Array:
        outcome = self.optima.find(region, start, Limits(tol))
        if outcome.ok:
            return outcome.theta
        message, bad_data = explain(self.setup, self.method, outcome)
        solution = solution_of(self.setup, self.method.name, outcome)
        detail = f"{message} This is the fit with {what}{self.where}."
        raise (DataError if bad_data else SolveError)(replace(solution, _detail=detail))


def _validated(path: LassoPath, whole: _Fits, held_out: dict[Any, np.ndarray]) -> LassoPath:
    setup, problem = whole.setup, whole.problem
    (part,), model = problem.source.parts(), setup.model
    weight = np.prod([np.ones(part.rows), *jax.tree.leaves((part.count, part.sampling))], 0)
    losses: list[list[float]] = []
    slopes = model.slopes(setup.layout)  # type: ignore[attr-defined]
    ridge = np.asarray(model.l2).reshape(-1, 1) / 2  # type: ignore[attr-defined]

    def on(rows: np.ndarray) -> Problem:
        return replace(problem, source=problem.source.restricted(rows))

    for fold, rows in held_out.items():
        training, where = on(~rows), f", without the fold {fold!r}"
        fits = _Fits(replace(setup, problem=training), whole.method, training, whole.tol, where)
        # Where rows are compared with each other, one's loss is what it adds to that of the rest.
        judged = problem if problem.holds else on(rows)
        losses.append([])
        for theta in fits.along(path.l1):
            loss = mean_loss(judged, theta)
            if problem.holds:
                loss += (
                    (loss - mean_loss(training, theta)) * weight[~rows].sum() / weight[rows].sum()
                )
            losses[-1].append(loss - np.sum(ridge * theta[slopes].reshape(len(ridge), -1) ** 2))

    shares = np.array([weight[rows].sum() for rows in held_out.values()]) / weight.sum()
    loss = shares @ np.nan_to_num(losses, nan=np.inf, posinf=np.inf)
    return replace(
        path, loss=loss, stderr=np.sqrt(shares @ (losses - loss) ** 2 / (len(shares) - 1))
    )


def _read_folds(setup: Setup, folds: ArrayLike, seed: int) -> dict[Any, np.ndarray]:
    """The rows of each fold. Those of weight zero are in none."""
    setup.nuisance.check_rows("`folds`")
    if setup.problem.source.rows is None:
        raise ValueError("`folds` needs the data in memory, not a Stream.")
    (source,) = setup.problem.source.parts()
    present = np.ones(source.rows, bool) if source.count is None else np.asarray(source.count) > 0
    if np.ndim(folds) == 0:
        check_count(folds, "folds", least=2)
        if folds > present.sum():
            raise ValueError(f"There are {folds:,} folds, but only {present.sum():,} rows.")
        count, folds = folds, np.zeros(source.rows, int)
        folds[present] = np.random.default_rng(seed).permutation(present.sum()) % count
    if (folds := np.asarray(folds)).shape != (source.rows,):
        raise ValueError(f"`folds` has shape {folds.shape}, but there are {source.rows:,} rows.")
    if (missing := present & ((folds != folds) | np.array([fold is None for fold in folds]))).any():
        raise ValueError(f"`folds` is missing in row {missing.argmax()}. Give every row a fold.")
    if len(labels := np.unique(folds[present]).tolist()) < 2:
        raise ValueError("`folds` must name at least two folds.")
    return {label: present & (folds == label) for label in labels}


def _checked_penalties(l1: int | Sequence[float], ratio: float | None) -> np.ndarray | None:
    """From the largest to the smallest, or None if only their number is given."""
    check_positive(ratio, "ratio")
    if np.ndim(l1) == 0:
        check_count(l1, "l1")
        if ratio and ratio >= 1:
            raise ValueError(f"`ratio` must be below 1, not {ratio}.")
        return None
    values = np.asarray(l1, float)
    if values.ndim > 1 or not values.size or not np.all((values > 0) & (values < np.inf)):
        raise ValueError("`l1` must be a count, or a list of positive and finite penalties.")
    if ratio:
        raise ValueError("Give `ratio` or a list of penalties, not both.")
    return np.sort(values)[::-1]


def _sparse(theta: np.ndarray) -> CSR:
    used = np.flatnonzero(theta != 0)
    return scipy.sparse.csr_array((theta[used], used, [0, len(used)]), (1, len(theta)))
