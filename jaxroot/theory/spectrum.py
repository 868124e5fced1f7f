"""What the eigenvalues λ of M = QA say about the recursion θ ← θ + μ·Q·G(θ). NumPy only."""

from typing import Any

import numpy as np

from jaxroot.core.arrays import Array, PyTree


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
