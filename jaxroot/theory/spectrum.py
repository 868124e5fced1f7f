"""What M = QA and its eigenvalues λ say about the recursion θ ← θ + μ·Q·G(θ). NumPy only."""

from typing import Any

import numpy as np

from jaxroot.core.arrays import Array, PyTree

_MOST_STAGES = 100


def rate(eigenvalues: np.ndarray, step: Array) -> PyTree:
    """ρ(μ) = max |1 + μλ|, for one step or an array of them."""
    return np.abs(1 + np.multiply.outer(step, eigenvalues)).max(axis=-1)


def decay(eigenvalues: np.ndarray, step: float) -> float:
    """−ln ρ(μ), in a form that keeps its digits when ρ is all but 1."""
    moves = step * eigenvalues
    growth = np.max(2 * moves.real + np.abs(moves) ** 2)
    return float(-np.log1p(growth) / 2) if growth > -1 else np.inf


def max_step(eigenvalues: np.ndarray) -> float:
    """min −2·Re λ/|λ|², below which ρ < 1; or 0 if no step gives that."""
    if not np.all(eigenvalues.real < 0):
        return 0.0
    return float(np.min(-2 * (1 / eigenvalues).real))


def best_step(eigenvalues: np.ndarray) -> float:
    """The step with the least ρ; or 0 if no step gives ρ < 1."""
    limit = max_step(eigenvalues)
    a, r = -(limit * eigenvalues).real, np.abs(limit * eigenvalues) ** 2
    # In units of the limit, ρ² = 1 + μ·max(rμ − 2a) is convex, and falls at least until μ = ½.
    low, high = 0.5, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        worst = np.argmax(r * middle - 2 * a)
        low, high = (middle, high) if r[worst] * middle <= a[worst] else (low, middle)
    return low * limit


def eigenvalues_of(matrix: np.ndarray, inverse: np.ndarray | None = None) -> np.ndarray:
    """The eigenvalues from the smallest in size to the largest, as complex numbers.

    Each has an error near eps·‖M‖, which swamps the small ones if M is badly scaled. Those are
    taken from the `inverse`, where they are the large ones.
    """
    large = _by_size(matrix)
    if inverse is None or abs(large[0]) > 1e-4 * abs(large[-1]):
        return large
    flipped = _by_size(inverse)[::-1]
    # The error of each source, in units of eps. A pair has one size, so is never split.
    keep = np.abs(large) / abs(large[-1]) >= np.abs(flipped) / abs(flipped[0])
    count = int(np.sum(~keep))
    return np.concatenate([1 / flipped[:count], large[count:]])


def snapped(eigenvalues: np.ndarray, error: Array) -> np.ndarray:
    """With real parts within `error` of zero made zero: rounding must not decide stability."""
    real = np.where(np.abs(eigenvalues.real) <= error, 0, eigenvalues.real)
    return real + 1j * eigenvalues.imag


def _by_size(matrix: np.ndarray) -> np.ndarray:
    # QR iteration is at its most accurate with the large entries at the top left.
    order = np.argsort(-np.abs(np.diagonal(matrix)), kind="stable")
    matrix = matrix[np.ix_(order, order)]
    solver: Any = np.linalg.eigvalsh if np.array_equal(matrix, matrix.T) else np.linalg.eigvals
    values = solver(matrix).astype(complex)
    return values[np.argsort(np.abs(values), kind="stable")]


class Lyapunov:
    """The equation MP + PMᵀ + W = 0 for a stable M, by Roberts' sign iteration.

    SciPy's solver rotates into a Schur basis, which mixes columns of all scales and loses the small
    ones. This one only inverts and adds, and pays for the inverses once for any number of W.
    """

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
