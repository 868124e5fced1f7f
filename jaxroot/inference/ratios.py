"""Estimates of ratios, whose sampling errors are nearer to normal as logarithms."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.inference.remarks import Remarks
from jaxroot.inference.result import Inference


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Ratios(Inference):
    def _z(self) -> Array:
        return self._logs._z()

    def _pvalue(self) -> Array:
        return self._logs._pvalue()

    def _ends(self, level: float) -> tuple[Array, Array]:
        lower, upper = np.exp(self._logs._ends(level))
        return lower, upper

    def _estimates(self, exponentiate: bool) -> tuple[Array, Array]:
        return super()._estimates(False)  # a ratio is exponentiated already

    def _columns(self, level: float, exponentiate: bool) -> dict[str, np.ndarray]:
        return super()._columns(level, False)

    def _notes(self) -> Remarks:
        note = "The tests are of a ratio of 1, and they and the intervals are on the log scale."
        return Remarks([note]) + super()._notes()

    @property
    def _logs(self) -> Inference:
        ratios = self._flat()
        return self._linearised(np.log(ratios), np.diag(1 / ratios), self.names)
