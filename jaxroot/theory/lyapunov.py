"""The equation MP + PMᵀ + W = 0 for a stable M, by Roberts' sign iteration.

SciPy's solver rotates into a Schur basis, which mixes columns of all scales and loses the small
ones. This one only inverts and adds, and pays for the inverses once for any number of W.
"""

import numpy as np

_MOST_STAGES = 100


class Lyapunov:
    def __init__(self, M: np.ndarray, eigenvalues: np.ndarray) -> None:
        self._stages: list[tuple[float, np.ndarray]] = []
        # Each stage keeps P and draws M towards −I, where the answer is W/2.
        for _ in range(_MOST_STAGES):
            sizes = np.sqrt(np.abs(eigenvalues))
            factor = 1 / (sizes.min() * sizes.max())
            M, eigenvalues = factor * M, factor * eigenvalues
            inverse = _inverse(M)
            self._stages.append((factor, inverse))
            M, eigenvalues = (M + inverse) / 2, (eigenvalues + 1 / eigenvalues) / 2
            if np.abs(M + np.eye(len(M))).max() < 1e-12:
                return
        raise ValueError("QA is too near to being unstable for its noise to be predicted.")

    def solve(self, W: np.ndarray) -> np.ndarray:
        for factor, inverse in self._stages:
            W = factor * (W + inverse @ W @ inverse.T) / 2
        return W / 2


def _inverse(M: np.ndarray) -> np.ndarray:
    """With the diagonal scaled to 1 first, so that units do not choose the pivots."""
    size = np.sqrt(np.abs(np.diagonal(M)))
    scale = np.outer(size, size) if size.all() else 1.0
    return np.linalg.inv(M / scale) / scale
