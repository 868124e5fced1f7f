import gc
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# Nearly all of the suite's time goes in tracing and compiling programs that run once.
jax.config.update("jax_traceback_in_locations_limit", 0)
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
gc.set_threshold(100_000, 50, 100)

SHARED = Path(os.environ.get("JAXROOT_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data sets. CI must have it; elsewhere its tests skip."""
    if not SHARED.is_dir():
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("no reference data: point JAXROOT_DATA at the folder")
    return SHARED


@pytest.fixture
def float32():
    """Run one test as a user who never turned x64 on."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True)
def no_recent_ctrl_c():
    from jaxroot.solving import progress

    progress.ctrl_c_times.clear()
