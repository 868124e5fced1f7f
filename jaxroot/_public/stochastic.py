"""Names for the top level."""

from jaxroot.data.sampler import Sampler
from jaxroot.methods.epoch_gd import EpochGD
from jaxroot.methods.one_pass import OnePass
from jaxroot.methods.sgd import SGD
from jaxroot.solving import epochs, paths, single_pass  # noqa: F401 (they register the methods)

__all__ = ["SGD", "EpochGD", "OnePass", "Sampler"]
