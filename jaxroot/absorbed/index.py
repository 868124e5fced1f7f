"""Equations of the form x·s(η, y) with η = x·θ + offset, to whose η an effect can be added."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.absorbed.projection import blocks, over_rows
from jaxroot.core.arrays import Array, DType, Flag, PyTree, Scalar, irregular, is_numpy, or_one, xp
from jaxroot.core.control import frozen, insist
from jaxroot.core.pytrees import settings, static
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.data.cpu import by_rows
from jaxroot.data.tables.table import row_dtype
from jaxroot.equations.base import Model
from jaxroot.models import families
from jaxroot.models.generalised import GLM
from jaxroot.models.linear import LinearModel, Penalised

_BLOCK = 2**16  # rows that are cast at a time
_PROBES = np.pi ** np.arange(1, 6)  # from where a link bends to where it has saturated


def traced_on_rows(function: Callable[..., PyTree], *arrays: Array, dtype: DType) -> Traced:
    """A function of one row of `arrays`, whose floats it sees as `dtype`."""
    dtypes = [dtype if x.dtype.kind == "f" else row_dtype(x.dtype) for x in arrays]
    shapes = (jax.ShapeDtypeStruct(x.shape[1:], d) for x, d in zip(arrays, dtypes, strict=True))
    return trace(function, *shapes)


def on_rows(function: Traced, *arrays: Array) -> list[Array]:
    """Each result of a `traced_on_rows` for all the rows. On the host they are float64."""
    dtypes = [node.aval.dtype for node in function.graph.inputs[-len(arrays) :]]
    if not is_numpy(arrays):
        given = [jnp.asarray(x, d) for x, d in zip(arrays, dtypes, strict=True)]
        return jax.vmap(functools.partial(_as_list, function))(given)
    found = np.empty((function.result.num_leaves, len(arrays[0])))

    def part(run: slice) -> None:
        for rows in blocks(run, _BLOCK):
            given = [np.asarray(x[rows], d) for x, d in zip(arrays, dtypes, strict=True)]
            found[:, rows] = by_rows(_as_list, function, given, among=found.shape[1])

    over_rows(part, found.shape[1])
    return list(found)


def _as_list(function: Traced, row: list[Array]) -> list[Array]:
    return jax.tree.leaves(function.inline(*row))


class Slopes(NamedTuple):
    """A weight times the score s(η, y) and the curvature −∂s/∂η; and its mean, if that differs."""

    function: Traced
    sign: Array  # that makes s fall as η rises, since the sign of a user's H is arbitrary

    @property
    def eps(self) -> float:
        return float(np.finfo(self.function.graph.outputs[0].aval.dtype).eps)

    def __call__(self, eta: Array, y: Array, weight: Array | None = None) -> list[Array]:
        weight = xp.ones_like(eta) if weight is None else weight
        return on_rows(self.function, eta, y, self.sign * weight)


def _slopes(model: "LinearModel | HandWritten", eta: Array, y: Array, weight: Array) -> list[Array]:
    score, slope = families.slope(lambda eta: model.score(eta, y), eta)
    found = [score, -slope]
    if isinstance(model, GLM) and model.family.canonical != model.link:
        found.append(model.expected_curvature(eta))
    return [jnp.where(weight != 0, x, 0) * weight for x in found]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Index:
    """What absorbing needs to know of a model."""

    slopes: Slopes
    predictor: Traced | None  # from a mean to its η
    link: str | None = static()  # None for a user's H
    pull: float = static()  # how far a row's first guess of its mean is from y, towards the mean

    @classmethod
    def of(cls, model: "LinearModel | HandWritten", leaves: list[Array], dtype: DType) -> "Index":
        y, zeros = leaves[1], xp.zeros_like(leaves[1], dtype)
        function = traced_on_rows(Partial(_slopes, model), zeros, y, zeros, dtype=dtype)
        slopes = Slopes(function, dtype.type(1))
        if isinstance(model, HandWritten):
            sign = xp.where(xp.nansum(frozen(slopes(zeros, y)[1])) < 0, -1, 1)
            sign = xp.where(frozen(model).has_its_form(frozen(leaves), dtype), sign, np.nan)
            return cls(slopes._replace(sign=sign.astype(dtype)), None, None, 0)
        if not isinstance(model, GLM):
            return cls(slopes, None, "logit", 0)
        predictor = traced_on_rows(families.LINKS[model.link].predictor, zeros, dtype=dtype)
        pull = 0.5 if model.family is families.Binomial else 0.05
        return cls(slopes, predictor, model.link, pull)

    def edges(self, y: Array) -> Array:
        """−1 for a row that is best fitted by η = −∞, as a count of zero is; +1 for +∞; or 0."""
        if self.link is None:
            return self._probed(y)
        above = (y == 1) & (self.link in families.UNBOUNDED)
        return above.astype(np.int8) - ((y <= 0) & (self.link in ("log", *families.UNBOUNDED)))

    def guess(self, y: Array, weight: Array) -> tuple[Scalar, Array | None]:
        """One η that suits all the rows; and a nearer one for each, if the link can tell."""
        if self.predictor is None:
            return 0.0, None
        mean = weight @ y / or_one(weight.sum())
        (etas,) = on_rows(self.predictor, xp.append((1 - self.pull) * y + self.pull * mean, mean))
        level = xp.where(xp.isfinite(etas[-1]), etas[-1], 1)
        return level, xp.where(xp.isfinite(etas[:-1]), etas[:-1], level)

    def _probed(self, y: Array) -> Array:
        """Such a row's score never changes sign, and fades away on the side that it points to."""
        zeros = xp.zeros_like(y, float)
        middle = self.slopes(zeros, y)[0]
        crosses, fades = middle == 0, []
        for side in (-1, 1):
            last = zeros + 1
            for eta in (side * _PROBES).tolist():
                share = self.slopes(zeros + eta, y)[0] / middle
                crosses, last = crosses | (share < 0), xp.where(xp.isnan(share), last, share)
            fades.append(last < 1e-9)
        # One that fades on both sides, as Tukey's does, changes sign somewhere between the probes.
        edges = fades[1].astype(np.int8) - fades[0]
        return edges * (~crosses & (edges == xp.sign(middle)))


@settings
@dataclass(frozen=True)
class HandWritten(Penalised):
    """A user's H, whose s is read off a row with a single 1 in it."""

    H: Model
    width: int = static()
    has_offset: bool = static()

    @classmethod
    def of(cls, H: Model, row: PyTree) -> tuple["HandWritten", Traced]:
        """With H's graph, in which the values that it closes over show."""
        x, _, *offset = row
        if x.ndim != 1 or (offset and offset[0].ndim):
            raise not_an_index("is not given a matrix X, or is given more than one offset a row")
        theta = jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype, 1.0))
        try:
            traced = trace(Partial(type(H).__call__, H), row, theta)
        except (TypeError, IndexError) as error:
            raise not_an_index(f"fails on such a θ ({error})") from error
        if getattr(jax.eval_shape(traced, row, theta), "shape", None) != x.shape:
            raise not_an_index("does not return one number for each column of X")
        return cls(H, x.size, bool(offset)), traced

    def score(self, eta: Array, y: Array) -> Array:
        x = jnp.eye(1, self.width, dtype=eta.dtype)[0]
        row = (x, y, jnp.zeros_like(eta))[: 2 + self.has_offset]
        return jnp.ravel(self.H(row, eta * x))[0].astype(eta.dtype)

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, None]:
        return self.along(row, theta, self.score(self.eta(row, theta), row[1]))[0], None

    def has_its_form(self, leaves: list[Array], dtype: DType) -> Flag:
        """Refuse an H that is not x·s(η, y) in every row, at some θ of no special kind."""
        sizes = or_one(xp.abs(leaves[0].astype(dtype)).max(axis=0))
        theta = irregular(sizes) / sizes / self.width

        def gap(theta: Array, *row: Array) -> tuple[Array, Array]:
            given = self.H(row, theta)
            score = self.score(self.eta(row, theta), row[1])
            return jnp.max(jnp.abs(given - row[0] * score) / or_one(jnp.abs(row[0]))), score

        function = traced_on_rows(Partial(gap, theta.astype(dtype)), *leaves, dtype=dtype)
        gaps, scores = map(xp.abs, on_rows(function, *leaves))
        wrong = gaps > np.finfo(dtype).eps ** 0.5 * (scores + xp.nanmedian(scores))
        return insist(
            ~wrong.any(), lambda: not_an_index(f"has another form in row {wrong.argmax()}")
        )


def not_an_index(fault: str) -> ValueError:
    return ValueError(
        "Effects are added to the predictor η = x·θ + offset, so H((x, y), θ) or "
        f"H((x, y, offset), θ) must be x·s(η, y), with θ a vector. This H {fault}. For another "
        "form, give the levels dummies in a sparse X."
    )
