"""Two real processes on loopback, with two devices each and unequal parts of the rows."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import process_worker
import pytest
import statsmodels.api as sm


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"PYTHONPATH": str(Path(__file__).parents[1]), "JAX_PLATFORMS": "cpu"}
    logs = [tmp_path_factory.mktemp("process") / "output" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        workers = []
        for number, log in enumerate(logs):
            command = [sys.executable, process_worker.__file__, str(number), str(port)]
            output = stack.enter_context(log.open("w"))
            worker = subprocess.Popen(command, env=env, stdout=output, stderr=output)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        codes = [worker.wait(timeout=170) for worker in workers]
    texts = [log.read_text() for log in logs]
    assert codes == [0, 0], texts
    return [json.loads(text[text.index('{"dense"') :].splitlines()[0]) for text in texts]


@pytest.mark.parametrize("case", ["dense", "sparse stream", "one part empty", "global arrays"])
def test_both_get_the_fit_to_all_the_rows(results, case):
    expected = sm.OLS(process_worker.y, process_worker.X).fit(cov_type="HC0")
    assert results[0][case] == results[1][case]
    assert not isinstance(results[0][case], str), results[0][case]
    theta, cov = results[0][case]
    np.testing.assert_allclose(theta, expected.params, rtol=1e-10)
    np.testing.assert_allclose(cov, expected.cov_params(), rtol=1e-8)


def test_clusters_that_span_the_processes(results):
    options = {"groups": process_worker.CLUSTERS, "use_correction": False}
    expected = sm.OLS(process_worker.y, process_worker.X).fit(cov_type="cluster", cov_kwds=options)
    for result in results:
        np.testing.assert_allclose(result["clustered"], expected.cov_params(), rtol=1e-8)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("missing value", "nan in row 250"),
        ("failing reader", "the disk has gone"),
        ("other widths", "(2,) in data[0] on process 1"),
        ("same rows", "counted twice"),
    ],
)
def test_a_fault_on_one_is_reported_on_both(results, case, message):
    assert message in results[0][case] and message in results[1][case]
