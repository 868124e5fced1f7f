"""An H with its jumps smoothed, which gives its mean the Jacobian that autodiff would miss."""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, Flag, PyTree, Scalar, add_at, or_one, xp
from jaxroot.core.control import frozen, insist, possibly, surely
from jaxroot.core.tracing.graph import trace
from jaxroot.data.cpu import on_few_rows
from jaxroot.data.memory import Arrays, fits_in_one_piece
from jaxroot.data.slab import Batch
from jaxroot.equations.base import Structure
from jaxroot.equations.equation import Equation
from jaxroot.equations.jumps.indicators import Kernel, indicators_of
from jaxroot.equations.jumps.probing import gap_errors, gaps, jumping, jumps_anywhere
from jaxroot.equations.problem import Problem

# A histogram of |gap|/unit, with this many bins to each doubling.
_PER_OCTAVE, _OCTAVES = 8, 64
_BINS = 2 * _OCTAVES * _PER_OCTAVE
_FEWEST_IN_PEAK = 20  # rows: with fewer, a narrow window adds more noise than it removes bias
_REFINEMENTS = 3  # of each row's bandwidth: more change the errors little
HIDDEN_JUMP = (
    " H jumps as θ moves, in a way that autodiff cannot see and jaxroot cannot smooth: through "
    "floor, round, argmax or an index, or inside a loop, branch or custom derivative. Write the "
    "jump with a comparison, `jnp.where` or `jnp.sign` in H itself, or replace it with a sigmoid."
)


def barrier(u: Array) -> Array:
    """The step whose roots, for a quantile, follow an interior-point method's central path.

    Its long tails let Newton's method feel rows that are still far off. They end at |u| = 1000.
    """
    u = jnp.clip(u, -1e3, 1e3)
    step = u / (1 + jnp.sqrt(1 + u**2))
    faded = (u / 1e3) ** 2 * (2 - (u / 1e3) ** 2)
    return (1 + step + faded * (jnp.sign(u) - step)) / 2


def gaussian(u: Array) -> Array:
    """The normal distribution function, with a narrow dent in its slope that has no net area.

    A root puts some rows exactly on the jump. Counting them in full overstates the density, and
    95% intervals for a 0.9 quantile of 300 rows then cover 89%. In the dent they count for 0.4.
    """
    u = jnp.clip(u, -40, 40)
    dent = 0.6 * (2 * math.pi) ** -0.5 * u * jnp.exp(-((u / 0.015) ** 2))
    return lax.erfc(-u * 0.5**0.5) / 2 - dent


def first_stride(problem: Problem) -> int:
    """For a subsample that leaves about as many rows in doubt as it has; or 1, if none pays."""
    if not isinstance(source := problem.source, Arrays) or problem.diagonal or problem.region:
        return 1
    if fits_in_one_piece(source.table, 1):  # an accelerator reads its rows sooner than it gets more
        return 1
    stride = int(source.rows / max((source.rows * problem.size) ** (2 / 3), 2000))
    return stride if stride >= 4 else 1


def smoothed(problem: Problem, bandwidths: PyTree, kernel: Kernel) -> Problem:
    """The problem with smoothed steps. It has no loss, since H's own no longer matches.

    `bandwidths` has an entry for each gap, or is a `Partial` that finds them from a row.
    """
    equation = problem.equation
    indicators = indicators_of(equation)

    def H(
        constants: list[Array], shift: Array, bandwidths: PyTree, row: list[Array], theta: Array
    ) -> PyTree:
        widths = bandwidths(row) if callable(bandwidths) else bandwidths
        return (indicators.smooth([*constants, *row, theta], widths, kernel) + shift,)

    shift = np.zeros(problem.size, equation.dtype)
    bound = jax.tree_util.Partial(H, equation.function.constants, shift, bandwidths)
    structure, rows = Structure(unique=problem.structure.unique), problem.source.rows or 0
    problem = replace(problem, structure=structure, usual_rows=rows // first_stride(problem))
    return problem.with_function(trace(bound, *equation.arguments))


def with_bandwidths(smooth: Problem, bandwidths: Array) -> Problem:
    """A `smoothed` problem at other bandwidths, without tracing it again."""
    return _with_constant(smooth, -1, bandwidths)


def with_shift(smooth: Problem, shift: Array) -> Problem:
    """A `smoothed` problem with a constant added to H."""
    return _with_constant(smooth, -2, shift)


def induced(problem: Problem, theta: Array, pilot: Array, tied: Array, reach: Array) -> Problem:
    """Brown and Wang's induced smoothing: a row's bandwidth is the standard error of its gap.

    One bandwidth is too wide for rows with little noise, and too narrow for those with much. The
    errors depend on A, so the two are found in turn, from the `pilot` bandwidths. `tied` gaps keep
    those: they have no density, so their errors would shrink to zero.

    The bandwidth is `reach` such errors.
    """

    def widths(
        equation: Equation, at: Array, pilot: Array, free: Array, R: Array, row: PyTree
    ) -> Array:
        stderr = gap_errors(equation, at, R, row)
        return jnp.where(free & (stderr > 0) & jnp.isfinite(stderr), stderr, pilot)

    def refine(_: Array, R: Array) -> Array:
        means = _with_constant(fixed, -1, R).measure(theta, "jacobian", "meat")
        A, meat = problem.factor_jacobian(means.jacobian), problem.factor_meat(means.meat)
        R = A.newton(meat.factor.T * meat.spread).T / xp.sqrt(means.n)
        return xp.where(A.full_rank, reach * R, 0).astype(theta.dtype)

    R, free = np.zeros((theta.size, theta.size), theta.dtype), (pilot > 0) & ~tied
    by_row = jax.tree_util.Partial(widths, frozen(problem.equation), theta, pilot, free, R)
    smooth = smoothed(problem, by_row, gaussian)
    fixed = frozen(smooth)
    return _with_constant(smooth, -1, problem.driver.repeat(_REFINEMENTS, refine, R))


def _with_constant(smooth: Problem, place: int, value: Array) -> Problem:
    constants = list(smooth.equation.function.constants)
    constants[place] = value.astype(smooth.equation.dtype)
    return smooth.with_function(replace(smooth.equation.function, constants=constants))


class Spread(NamedTuple):
    """How each gap is spread over the rows."""

    n: Array
    unit: Array
    on: Array  # the share of rows in which it is positive
    mean: Array  # of |gap|
    size: Array  # of the part that θ makes, which sets its rounding error
    below: Array  # the share of rows up to each bin's end

    def quantile(self, share: Scalar) -> Array:
        """Of |gap|, to within a bin."""
        bins = xp.sum(self.below < xp.reshape(share, (-1, 1)), axis=1) + 1
        return self.unit * 2 ** (bins / _PER_OCTAVE - _OCTAVES).astype(self.unit.dtype)

    def share_within(self, distance: Array) -> Array:
        return xp.take_along_axis(self.below, _bin(distance / self.unit)[:, None], 1)[:, 0]


def survey(problem: Problem, theta: Array, unit: Array) -> Spread:
    """One pass. The histogram covers nineteen powers of ten on each side of `unit`."""
    unit, width = or_one(unit).astype(theta.dtype), problem.equation.rows_width + len(unit)
    given = problem.equation, theta
    if found := on_few_rows(_gaps, given, problem.source):
        rows: PyTree = problem.source
        count = np.ones(rows.rows) if rows.count is None else rows.count
        totals = _tally(found[0], found[1], count, rows.sampling, unit)
        sums, counts = (total.astype(theta.dtype) for total in totals)
    else:
        sums, counts = problem.source.total(_of_batch, given, unit, width=width)
    return _shares(sums, counts, unit)


def density_bandwidths(spread: Spread, size: int) -> tuple[Array, Array, Array]:
    """Gaussian bandwidths for each gap's density at zero; whether rows tie there; and if it peaks.

    The window holds the share of rows that Hall and Sheather's rule gives for a 95% interval.
    That rule takes the density to be smooth. Where it has a peak, as when some rows have almost no
    noise, the window shrinks to the rows that the root's own sampling error carries over the jump.
    """
    n = spread.n
    z = xp.special.ndtri(xp.clip(spread.on, 0.5 / n, 1 - 0.5 / n))
    curvature = 1.5 * xp.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1)
    window = xp.maximum(2 * xp.cbrt(1.96**2 * curvature / n), 8 / n)
    # A root puts as many rows on the jump as there are parameters. They tell nothing of spread.
    tied = spread.share_within(1e-3 * window * spread.quantile(0.95))
    reach = spread.quantile(xp.minimum(tied + window, 0.95))
    # With a flat density, a quarter of the window's rows lie within a quarter of its reach.
    # `reach` is the end of a bin, so the distances are taken just inside theirs.
    inner, outer = (n * (spread.share_within(part * reach) - tied) for part in (0.24, 0.96))
    narrow = xp.minimum(1.5 * xp.sqrt(spread.on * (1 - spread.on) / n), window)
    peaked = (inner - outer / 4 > 2 * xp.sqrt(outer * 3 / 16)) & (n * narrow >= _FEWEST_IN_PEAK)
    reach = xp.where(peaked, spread.quantile(xp.minimum(tied + narrow, 0.95)), reach)
    return 0.7 * reach, tied > 3 * size / n + window / 2, peaked


def _gaps(given: tuple[Equation, Array], row: list[Array]) -> tuple[Array, Array]:
    """And the part of each that θ makes."""
    equation, theta = given
    return jax.jvp(lambda theta: gaps(equation, row, theta), (theta,), (theta,))


def _of_batch(batch: Batch, given: tuple[Equation, Array], unit: Array) -> PyTree:
    gap, part = jax.vmap(_gaps, (None, 0))(given, batch.dense)
    return _tally(gap, part, batch.count, batch.sampling, unit)


def _tally(gap: Array, part: Array, count: Array, sampling: Array | None, unit: Array) -> PyTree:
    counted = xp.isfinite(gap) & xp.isfinite(part)
    given = 1 if sampling is None else sampling[:, None], gap, part
    weight, gap, part = (xp.where(counted, x, 0).astype(gap.dtype) for x in given)
    places = _bin(abs(gap) / unit) + _BINS * np.arange(len(unit))
    counts = add_at(np.zeros(_BINS * len(unit)), places.ravel(), (count[:, None] * weight).ravel())
    # One product makes all the other sums, which is quicker to compile than four reductions.
    terms = [weight * x for x in (gap > 0, abs(gap), abs(part))]
    return count @ xp.hstack([xp.ones_like(gap[:, :1]), *terms]), counts.reshape(-1, _BINS)


def _shares(sums: Array, counts: Array, unit: Array) -> Spread:
    below = xp.cumsum(counts, axis=1)
    mass = or_one(below[:, -1])
    on, mean, size = sums[1:].reshape(3, -1) / mass
    return Spread(sums[0], unit, on, mean, size, below / mass[:, None])


def _bin(ratio: Array) -> Array:
    octave = xp.log2(xp.fmax(ratio, 2.0**-_OCTAVES)) + _OCTAVES
    return xp.clip(octave * _PER_OCTAVE, 0, _BINS - 1).astype(int)


def differentiable(problem: Problem, theta: Array) -> Problem:
    """The problem whose Jacobian at the root `theta` estimates that of E[H].

    That is `problem` itself unless H jumps. If it jumps in a way that cannot be smoothed, this
    raises, or under `jit` returns an equation of NaN.
    """
    return differentiable_with_support(problem, theta, by_row=False)[0]


def differentiable_with_support(
    problem: Problem, theta: Array, by_row: bool = True
) -> tuple[Problem, Array]:
    """Also the fewest rows that lie on one side of a jump: infinite if there is no jump.

    A covariance repays the passes that give each row its own bandwidth.
    """
    indicators, theta, fewest = indicators_of(problem.equation), frozen(theta), np.float64(np.inf)
    if indicators.steps and possibly((jumps := jumping(frozen(problem), theta)).any()):
        widths, tied, reach, fewest = _bandwidths(frozen(problem), theta, jumps)
        if by_row and not problem.diagonal:
            problem = induced(problem, theta, widths, tied, reach)
        else:
            problem = smoothed(problem, widths, gaussian)
    if not indicators.hidden or problem.structure.jumps is False:
        return problem, fewest
    seen = insist(
        ~jumps_anywhere(frozen(problem), theta),
        lambda: ValueError("The Jacobian of the mean of H cannot be found." + HIDDEN_JUMP),
    )
    return problem if surely(seen) else _scaled(problem, xp.where(seen, 1, np.nan)), fewest


def has_hidden_jump(problem: Problem, theta: Array) -> Flag:
    """Whether H is found to jump, other than at the indicators that can be smoothed."""
    is_suspect = indicators_of(problem.equation).hidden and problem.structure.jumps is not False
    return is_suspect and jumps_anywhere(*frozen((broadly_smoothed(frozen(problem), theta), theta)))


def broadly_smoothed(problem: Problem, theta: Array) -> Problem:
    """Each indicator spread over its mean gap, so that most rows have a slope."""
    if not (indicators := indicators_of(problem.equation)).steps:
        return problem
    unit = survey(problem, theta, np.ones(sum(indicators.sizes), theta.dtype)).mean
    return replace(smoothed(problem, unit, gaussian), structure=problem.structure)


def _bandwidths(problem: Problem, theta: Array, jumps: Array) -> tuple[Array, ...]:
    # Measuring in units of the mean gap makes the result the same in any units of the data.
    unit = survey(problem, theta, np.ones(len(jumps), theta.dtype)).mean
    spread = survey(problem, theta, unit)
    widths, tied, peaked = density_bandwidths(spread, theta.size)
    if surely((tied & jumps).any()):
        warnings.warn(
            "Many rows lie exactly on a jump of H, as with the quantile of whole numbers. Standard "
            "errors and derivatives assume continuous data there, so do not rely on them. Adding "
            "uniform noise to the responses (jittering) makes them continuous.",
            stacklevel=5,
        )
    beyond = xp.round(spread.n * xp.minimum(spread.on, 1 - spread.on))
    fewest = xp.where(jumps, beyond, np.inf).min()
    # Two standard errors make A less noisy. But they flatten a peak, and from a thin tail reach
    # the denser middle, which is √(fewest/d) standard errors away.
    reach = xp.clip(0.37 * xp.sqrt(fewest / theta.size) * ~(peaked & jumps).any(), 0.5, 2)
    return xp.where(jumps, widths, 0).astype(theta.dtype), tied, reach, fewest


def _scaled(problem: Problem, factor: Array) -> Problem:
    def H(equation: Equation, factor: Array, row: list[Array], theta: Array) -> tuple[Array]:
        return (factor.astype(theta.dtype) * equation(row, theta),)

    bound = jax.tree_util.Partial(H, problem.equation, factor)
    return problem.with_function(trace(bound, *problem.equation.arguments))
