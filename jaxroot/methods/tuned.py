"""The steps that `SGD()` gives itself."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.floats import irregular, or_one
from jaxroot.core.preconditioner import Preconditioner, largest_eigenvalue, times_Q
from jaxroot.core.pytrees import settings
from jaxroot.methods.base import View
from jaxroot.methods.sgd import SGD

# Where QA = −I, the step after t samples is _GAIN·ρ^(−1/3)·t^(−2/3), with ρ the pilot's rarity.
# That balances the bias of a large step against the lag of the average behind a small one.
_GAIN = 2.0


class Decay(NamedTuple):
    """The schedule first·(1 + t/knee)^(−2/3), but at most `most`. Its numbers are traced."""

    first: Array
    knee: Array
    most: Array

    def __call__(self, count: Array) -> Array:
        return xp.minimum(self.first * (1 + count / self.knee) ** (-2 / 3), self.most)


@settings
@dataclass(frozen=True)
class SVRG(SGD):
    """SGD on H(θ) − H(θₐ) + G(θₐ), whose noise fades as the anchor θₐ nears the root (SVRG)."""

    anchor: Array = None

    def update(
        self, theta: Array, memory: PyTree, total: Callable[[Array], Array], rate: Array
    ) -> tuple[Array, PyTree]:
        shift = self.batch_size * self.anchor.value - total(self.anchor.theta)
        return super().update(theta, memory, lambda theta: total(theta) + shift, rate)


def from_pilot(method: SGD, view: View, rarity: Array, samples: Array) -> SGD:
    """The first epoch, which goes on from a pilot's `samples`."""
    k, (Q, scale) = method.batch_size, _preconditioner(method, view)
    samples = xp.maximum(samples, 4 * rarity)
    first = _GAIN * rarity ** (-1 / 3) * samples ** (-2 / 3)
    most = 0.5 / xp.maximum(rarity, k)
    return _with_step(method, Decay(scale * first, samples / k, scale * most), Q)


def svrg(method: SGD, view: View, rarity: Array, samples: Array, step_multiplier: Array) -> SGD:
    """A later epoch of `samples`, from a point at which G and A are known."""
    k, (Q, scale) = method.batch_size, _preconditioner(method, view)
    step = xp.minimum(0.25 / rarity, 0.5 / k)
    if method.Q is None and method.projection is None:
        # An epoch shrinks the error by e^(−step·samples), and adds a share √(step·rarity) of noise.
        step = xp.minimum(step, xp.maximum(0.7 * xp.log(samples / rarity), 2) / samples)
    chosen = {field.name: getattr(method, field.name) for field in fields(method)}
    chosen |= {"step": step_multiplier * scale * step, "Q": Q, "reduction": "sum"}
    chosen |= {"average": False, "burn_in": 0}
    return SVRG(**chosen, anchor=view.point._replace(loss=None))


def from_diagonal(method: SGD, diagonal: Array, penalty: Array, step_multiplier: Array) -> SGD:
    """For a wide problem, from the diagonal of A alone, of which `penalty` is in every entry.

    Q stays a number, so that a penalty shrinks every parameter alike and sparse updates are cheap.
    """
    k, d = method.batch_size, diagonal.size
    sign = xp.where(xp.sum(xp.sign(diagonal)) > 0, -1, 1).astype(diagonal.dtype)
    sizes = xp.abs(times_Q(method.Q, diagonal))
    # The trace is the mean curvature of one row, and bounds that of G.
    trace = or_one(xp.sum(xp.maximum(sizes - penalty, 0)) + penalty)
    knee = trace / xp.maximum(trace / d, penalty)
    step = Decay(step_multiplier * 0.5 / trace, knee / k, step_multiplier / (k * trace))
    return _with_step(method, step, sign if method.Q is None else method.Q)


def _with_step(method: SGD, step: Decay, Q: Preconditioner) -> SGD:
    average = method.averages_from is not None
    return replace(method, step=step, Q=Q, reduction="sum", average=average)


def _preconditioner(method: SGD, view: View) -> tuple[PyTree, PyTree]:
    """Q, and the factor that brings the largest eigenvalue of QA to size 1."""
    jacobian = view.jacobian
    if method.Q is None and method.projection is None:
        return -jacobian.inverse, 1.0
    # A Euclidean projection has the right fixed point only if Q is a multiple of the identity.
    Q = jacobian.sign if method.Q is None else method.Q
    return Q, 1 / or_one(largest_eigenvalue(Q, jacobian.matrix, irregular(view.point.theta)))
