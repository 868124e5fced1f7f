"""Timings, simulations and slow checks. CONTRIBUTING.md says how to add one."""

import os
from pathlib import Path

# The NIST and LIBSVM files. Cases that need them are passed over if they are not there.
DATA = Path(os.environ.get("JAXROOT_DATA", Path(__file__).parents[2] / "shared" / "data"))
RESULTS = Path(__file__).parent / "results"

# JAX would otherwise take most of a card's memory, and leave the peers none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
