"""Timings and long simulations. Each module in `__main__.SUITE` has `run(quick) -> list[dict]`."""

import os
from pathlib import Path

# The NIST and LIBSVM files. Rows that need them are passed over if they are not there.
DATA = Path(os.environ.get("JAXROOT_DATA", Path(__file__).parents[2] / "shared" / "data"))
RESULTS = Path(__file__).parent / "results"
