"""What an iteration will do, and what a fit can promise."""

from jaxroot.theory.bounds import (
    Machine,
    SolverCosts,
    epoch_gd_bound,
    erm_bound,
    gd_rate,
    gd_steps,
    solver_costs,
    vc_bound,
    vc_sample_size,
    zero_one_risk,
)

__all__ = [
    "Machine",
    "SolverCosts",
    "epoch_gd_bound",
    "erm_bound",
    "gd_rate",
    "gd_steps",
    "solver_costs",
    "vc_bound",
    "vc_sample_size",
    "zero_one_risk",
]
