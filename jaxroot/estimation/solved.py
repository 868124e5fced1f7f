"""The equations behind a result, kept so that they can be tested, or solved under other weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.checks import refuse_wide
from jaxroot.core.control import in_float64
from jaxroot.data.groups import Grouped, Groups
from jaxroot.data.weighted import Weighted
from jaxroot.equations.setup import Setup
from jaxroot.estimation.prediction import flat
from jaxroot.estimation.sample import Sample
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.dependence import Dependence, read_dependence, read_lags
from jaxroot.inference.gmm import gmm, set_up_moments
from jaxroot.inference.influence import Influence
from jaxroot.inference.instruments import WeakInstruments
from jaxroot.inference.result import Inference
from jaxroot.inference.root import examine, set_up_at_root
from jaxroot.inference.sandwich import sandwich
from jaxroot.inference.score import Hypothesis
from jaxroot.inference.survey import Replicated
from jaxroot.inference.weighting import Moments
from jaxroot.solving.solution import SolveError
from jaxroot.solving.solve import solve

_MOVED = 0.05  # standard errors: a minimum of the same rows is found far more closely


@dataclass(frozen=True, eq=False)
class Solved:
    """By `solve` and `sandwich`."""

    sample: Sample
    root: PyTree
    options: Mapping[str, PyTree]

    def again(self, data: PyTree) -> tuple[Inference, Self]:
        """The result on the same rows with other weights."""
        solved = replace(self, root=solve(self.sample.H, data, self.root))
        found = sandwich(self.sample.H, data, solved.root, **self.sample.ids, **self.options)
        return solved.by_replicates(found, data), solved

    def by_replicates(
        self, found: Inference, data: PyTree, chosen: Array | None = None
    ) -> Inference:
        """If there are replicate weights, the covariance of their roots replaces a linear one.

        `found` is for chosen·θ, on `data` or else on the sample. A root that jumps, or that weak
        instruments determine, is too rough for that: a jackknife of a median does not converge.
        """
        is_rough = found.residual is None or isinstance(found._own_reference, WeakInstruments)
        if not isinstance(self.sample.assembly.design, Replicated) or is_rough:
            return found
        design, errors = self.sample.ids["clusters"], []
        data = self.sample.prepared() if data is None else data
        for name, factors in design.factors():
            try:
                root = solve(self.sample.H, reweighted(data, factors), self.root)
            except (SolveError, ValueError) as error:
                raise ValueError(f"There is no fit with the weights `{name}`. {error}") from error
            moved = flat(root.theta) - flat(self.root.theta)
            errors.append(moved if chosen is None else np.atleast_2d(chosen) @ moved)
        return replace(found, cov=found.cov * 0 + design.squares(errors), _factored=None)

    def influence(self, data: PyTree) -> Influence:
        """On the result's parameters. A θ that is no longer the root of the rows is refused."""
        setup = set_up_at_root(self.sample.H, data, self.root, None)[0]
        refuse_wide(setup.layout.size, setup.layout.dtype, "This", "Use fewer parameters.")
        root = examine(setup)
        return replace(root.influence, bread=root.readout() @ root.influence.bread)

    def clusters(self, data: PyTree) -> Grouping | None:
        """Of the first way, or a survey's primary units."""
        found = read_dependence(self.sample.ids.get("clusters"), self._set_up(data), data, None)
        return next(iter(found.ways), None)

    def hypothesis(self, matrix: np.ndarray, n: Scalar) -> Hypothesis:
        self.influence(data := self.sample.prepared())  # which checks that θ is still the root
        setup = self._set_up(data)
        return Hypothesis.of(setup, self.dependence(setup, data, n), in_float64(matrix))

    def dependence(self, setup: Setup, data: PyTree, n: Scalar) -> Dependence:
        ids, lags = self.sample.ids, self.options.get("lags")
        in_time = read_lags(lags, ids.get("time"), ids.get("groups"), setup, data, None, n)
        return in_time or read_dependence(ids.get("clusters"), setup, data, None)

    def _set_up(self, data: PyTree) -> Setup:
        if hasattr(self.sample.H, "instruments"):  # a fixed first stage would hide weak ones
            return set_up_moments(self.sample.H, data, self.root)[0]
        return set_up_at_root(self.sample.H, data, self.root, None)[0]


@dataclass(frozen=True, eq=False)
class Minimised(Solved):
    """By `gmm`, whose last weight is kept."""

    moments: PyTree
    weight: Array

    def again(self, data: PyTree) -> tuple[Inference, Self]:
        found = gmm(self.moments, data, self.root, **self.sample.ids, **self.options)
        return found, replace(self, root=found.theta, weight=found.weight)

    def influence(self, data: PyTree) -> Influence:
        setup = self._set_up(data)
        at = Moments.at(setup.problem, setup.theta)
        n, value, _, slopes, meat = at.means
        weighted = slopes.T @ in_float64(self.weight)
        bread = -np.linalg.solve(weighted @ slopes, weighted)
        noise = np.sqrt(np.abs(np.sum(bread @ meat * bread, axis=1)) / n)
        if np.any(np.abs(bread @ value) > _MOVED * noise + 1e-6 * np.abs(setup.theta)):
            raise ValueError("The data or the moments have changed since the fit. Fit again.")
        return at.influence(setup.problem, bread)

    def __reduce__(self) -> tuple[PyTree, ...]:
        return type(None), ()  # a result is pickled without its moments, which may be a lambda

    def _set_up(self, data: PyTree) -> Setup:
        return set_up_moments(self.moments, data, self.root)[0]


def reweighted(data: PyTree, factors: np.ndarray) -> PyTree:
    """With each observation's sampling weight multiplied by a factor."""
    if isinstance(data, Absorbed):
        return Absorbed(reweighted(data.data, factors), data.ids)
    given = data if isinstance(data, Weighted) else Weighted(data)
    if given.sampling is None:
        return replace(given, sampling=factors)
    if len(given.sampling) != len(factors):
        factors = factors[observations_of(data)]
    return replace(given, sampling=np.ravel(given.sampling) * factors)


def observations_of(data: PyTree) -> np.ndarray | slice:
    """The place of each row's observation, which is its group if H sees groups."""
    rows = data.data if isinstance(data, Weighted) else data
    return Groups.of(rows.ids).codes if isinstance(rows, Grouped) else slice(None)
