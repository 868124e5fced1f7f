"""The generalised method of moments, for more equations than parameters."""

from jaxroot.inference.gmm.estimate import GMM, gmm

__all__ = ["GMM", "gmm"]
