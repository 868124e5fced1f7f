"""The names by which fits know their mean. Saved fits hold them, so none may change or go."""

import functools
from dataclasses import replace

from jaxroot.models.censored import AFT, ERRORS, Tobit
from jaxroot.models.classifiers import Ordered, Softmax
from jaxroot.models.counts import ZeroInflated
from jaxroot.models.families import LINKS
from jaxroot.models.generalised import GLM
from jaxroot.models.linear import Regression
from jaxroot.models.survival import Cox


@functools.cache
def model_with_mean(name: str, limits: tuple[float, ...] = ()) -> Regression | None:
    """A model whose `expected` is that mean, if there is one."""
    models: list[Regression] = [GLM(link=link) for link in LINKS]
    models += [Softmax(), Softmax(reference=False), Ordered("logit"), Ordered("probit")]
    models += [Tobit(), *map(AFT, ERRORS), ZeroInflated(), Cox()]
    for model in (model for model in models if model.mean_name == name):
        return replace(model, limits=limits) if limits else model  # type: ignore[call-arg]
    return None
