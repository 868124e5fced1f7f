"""A line search that needs no loss.

Along θ + t·p it watches φ(t) = c·G(θ + t·p) / c·G(θ), which starts at 1 and should end near 0. If G
is a gradient and c = p, then φ is the slope of the loss, and this is a Wolfe search.
"""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, Flag, Scalar, all_finite, epsilon, pick, xp
from jaxroot.methods.base import Point

_MAX_TRIES = 30
_FACTORS = np.exp2([1, 2, 4, 8, 16, 32])  # a start may be wrong by any power of ten


class Line(NamedTuple):
    direction: Array  # p
    covector: Array  # c
    step: Array  # the t to try next
    short: Array  # the largest t that was too short, or 0
    far: Array  # the smallest t that was too far, or ∞
    tries: Array
    crossed: Array  # φ was negative at `far`, so has a zero inside the bracket

    @classmethod
    def along(cls, direction: Array, covector: Array, step: Scalar = 1.0) -> "Line":
        step, short, far = (xp.asarray(t, direction.dtype) for t in (step, 0, np.inf))
        return cls(direction, covector, step, short, far, np.int32(0), np.bool_(False))

    def trial(self, origin: Point) -> Array:
        return origin.theta + self.step * self.direction

    def remaining(self, origin: Point, trial: Point) -> Array:
        """φ."""
        return (self.covector @ trial.value) / (self.covector @ origin.value)

    def judge(
        self, origin: Point, trial: Point, worse: Flag = False
    ) -> tuple["Line", Array, Array]:
        """The next state, whether to accept `trial`, and whether the search has failed.

        `worse` is the caller's own reason to think that the trial went too far.
        """
        phi = self.remaining(origin, trial)
        crossed, gained = phi < -0.5, phi < 0.999
        if origin.loss is not None:
            gain, noise = origin.loss - trial.loss, loss_noise(origin.loss)
            promised = self.step * (self.direction @ origin.value)
            crossed &= gain < 0.1 * promised + noise
            gained, worse = gained | (gain > noise), ~(gain >= -noise)
        too_far = crossed | worse | ~all_finite(trial.value) | ~xp.isfinite(phi)
        short = xp.where(too_far, self.short, self.step)
        far = xp.where(too_far, self.step, self.far)
        crossed = xp.where(too_far, crossed, self.crossed)
        tight = far < xp.where(crossed, 1.2, 2.5) * short
        accept = ~too_far & ((phi <= 0.9) | (tight & (crossed | gained)))

        factor = pick(_FACTORS.astype(phi.dtype), xp.minimum(self.tries, len(_FACTORS) - 1))
        step = xp.where(xp.isinf(far), short * factor, xp.sqrt(short) * xp.sqrt(far))
        step = xp.where(short == 0, far / factor, step)
        failed = ~accept & ((self.tries >= _MAX_TRIES) | (~too_far & tight))
        step = xp.where(accept, self.step, step)
        line = Line(self.direction, self.covector, step, short, far, self.tries + 1, crossed)
        return line, accept, failed


def loss_noise(loss: Array) -> Array:
    """A change in the loss that is too small to trust."""
    return epsilon(loss) ** 0.5 * xp.abs(loss) + 100 * epsilon(loss)
