"""The recursion θ ← θ + μ·Q·H on one sample, or one small batch, at a time."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.core.checks import check_choice, check_count, check_limit
from jaxroot.core.control import known, surely
from jaxroot.core.counter import Counter
from jaxroot.core.preconditioner import times_Q
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.core.shuffle import ORDERS, Key
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.methods.recursion import Recursion
from jaxroot.methods.stochastic import BatchSums, Projection, Stochastic, flat_projection


@settings
@dataclass(frozen=True)
class SGD(Recursion, Stochastic):
    """θ ← θ + step·Q·H, with H from one batch of samples for each update.

    With no `step` and no `optimizer` it tunes itself: a pilot sample gives the start, Q = −A⁻¹ and
    a decreasing step, and the iterates are averaged.

    Args:
        step: A number of either sign, or an optax schedule of the number of updates made.
        Q: A matrix, a diagonal or a function. With a `step`, the default is the identity.
        batch_size: The samples in each update.
        reduction: "mean" averages H over a batch. "sum" adds it up, so the step is per sample.
        order: "shuffle" takes each epoch in a new order, "cycle" takes the rows as they come, and
            "replace" draws them with replacement. A batch runs on over the end of an epoch.
        key: A `jax.random.key` or a seed, for the order and for a `Sampler`. The default is 0.
        epochs: How many epochs `solve` runs. By default it stops once the residual is within `tol`.
        average: Whether the estimate is the mean of the iterates. By default, only if self-tuned.
        burn_in: The number of updates that are left out of that mean.
        projection: A function applied to θ after each update, such as one of `optax.projections`.
        optimizer: An optax transformation, in place of `step`. Its gradient is −Q·H.

    >>> x, H = np.array([1.0, 3.0]), lambda x, theta: x - theta
    >>> print(jaxroot.iterate(H, x, 0.0, jaxroot.SGD(0.5, order="cycle"), 3).theta)
    [0.5   1.75  1.375]
    """

    _: KW_ONLY
    batch_size: int = static(1)
    reduction: str = static("mean")
    order: str = static("shuffle")
    key: Key = None
    epochs: Array | int | None = None
    average: bool | None = static(None)
    burn_in: Array | int = 0
    projection: Projection | None = None
    optimizer: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check()
        check_choice(self.reduction, "reduction", ("mean", "sum"))
        check_choice(self.order, "order", ORDERS)
        check_limit(self.epochs, "epochs")
        if self.average not in (None, False, True):
            raise TypeError("`average` is True or False. `burn_in` says when averaging starts.")
        if known(self.burn_in) is not None or self.burn_in is None:
            check_count(self.burn_in, "burn_in", least=0)
        if self.averages_from is None and surely(self.burn_in > 0):
            raise ValueError("`burn_in` delays averaging, so it needs `average=True`.")
        if self.optimizer is None:
            return
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError("`optimizer` must be an optax transformation, such as optax.adam(0.1).")
        if self.step is not None:
            raise ValueError("Give `step` or `optimizer`, not both: an optimizer has its own step.")

    @property
    def tunes_itself(self) -> bool:
        return self.step is None and self.optimizer is None

    @property
    def averages_from(self) -> Array | int | None:
        averages = self.tunes_itself if self.average is None else self.average
        return self.burn_in if averages else None

    @property
    def divisor(self) -> int:
        """What the sum of H over a batch is divided by."""
        return self.batch_size if self.reduction == "mean" else 1

    def bind(self, layout: Layout) -> Self:
        return replace(
            super().bind(layout),
            projection=self.projection and flat_projection(self.projection, layout),
            optimizer=self.optimizer and _flat_optimizer(self.optimizer, layout, self.divisor),
        )

    def start(self, theta: Array) -> tuple[Array, PyTree]:
        return theta, self.optimizer and self.optimizer.init(theta)

    def rate(self, count: Counter, dtype: DType) -> Array:
        step = jnp.ones((), dtype) if self.optimizer else self.step_at(count.whole(), dtype)
        return step / self.divisor

    def move(
        self, theta: Array, memory: PyTree, sums: BatchSums, rate: Array
    ) -> tuple[Array, PyTree]:
        value = times_Q(self.Q, sums(theta)[0])
        if self.optimizer:
            theta, memory = self.optimizer.update(value, memory, theta)
        else:
            theta = theta + rate * value
        return self.projection(theta) if self.projection else theta, memory


class _Optimizer(NamedTuple):
    init: Traced
    update: Traced


def _flat_optimizer(optimizer: Any, layout: Layout, divisor: int) -> _Optimizer:
    """Traced, so that an optimizer that is built anew for each call compiles only once."""

    start, transform = optimizer.init, optimizer.update

    def init(theta: Array) -> PyTree:
        return jax.tree.map(jnp.asarray, start(layout.unflatten(theta)))

    def update(value: Array, state: PyTree, theta: Array) -> tuple[Array, PyTree]:
        # With all the arithmetic on leaves, XLA never has to form a flat vector.
        gradient = jax.tree.map(lambda leaf: leaf * (-1 / divisor), layout.unflatten(value))
        theta = layout.unflatten(theta)
        try:
            move, new = transform(gradient, state, theta)
        except TypeError as error:
            if "required keyword" not in str(error):
                raise
            raise TypeError(
                "This optimizer needs the loss itself, as optax.lbfgs and optax.polyak_sgd do, and "
                "SGD gives it only gradients. Use one such as optax.adam, or jaxroot.LBFGS()."
            ) from error
        new = jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), new, state)
        return layout.flatten(jax.tree.map(jnp.add, theta, move)), new

    theta = jax.ShapeDtypeStruct((layout.size,), layout.dtype)
    first = trace(init, theta)
    state = first.result.unflatten(node.example for node in first.graph.outputs)
    return _Optimizer(first, trace(update, theta, state, theta))
