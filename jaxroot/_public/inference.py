"""Names for the top level."""

from jaxroot.inference.bootstrap import bootstrap, influence
from jaxroot.inference.gmm import gmm
from jaxroot.inference.result import Inference
from jaxroot.inference.sandwich import sandwich

__all__ = ["Inference", "bootstrap", "gmm", "influence", "sandwich"]
