"""A saved fit comes back whole, and its file is only ever data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxroot
from jaxroot import estimate, load, models

STORED = Path(__file__).parent / "stored" / "estimate-version-1.npz"
ROWS = np.arange(120)
FRAME = pd.DataFrame(
    {
        "x": np.where(ROWS == 5, np.nan, np.sin(ROWS)),
        "u": 1 + ROWS % 11,
        "g": np.array(["a", "b", "c"])[ROWS % 3],
        "firm": ROWS % 8,
        "y": np.array(["no", "yes"])[1 * (np.sin(ROWS) + 2 * np.cos(ROWS**2) > 0)],
    }
)
TEXT = "y ~ bs(x, df=3) + poly(np.log(u), 2) + C(g, contr.treatment('b')) + scale(u):g"


@pytest.fixture(scope="module")
def fit():
    return estimate(models.logistic(), FRAME, formula=TEXT, clusters="firm", correction="CR2")


def test_the_first_version_still_gives_the_same_fit(fit):
    stored = load(STORED)
    assert stored.names == fit.names and list(stored.dropped) == [5] and stored.solution.ok
    pd.testing.assert_frame_equal(stored.to_frame(), fit.to_frame())
    pd.testing.assert_frame_equal(stored.predict(FRAME, level=0.9), fit.predict(FRAME, level=0.9))
    pd.testing.assert_frame_equal(stored.margins(data=FRAME).to_frame(), fit.margins().to_frame())
    np.testing.assert_allclose(np.delete(stored.residuals(FRAME), 5), fit.residuals())
    np.testing.assert_allclose(stored.wald(term="g"), fit.wald(term="g"), 1e-6)
    np.testing.assert_allclose([stored.aic, stored.bic], [fit.aic, fit.bic])
    with pytest.raises(ValueError, match="needs the data"):
        stored.predict()


def test_a_fresh_process_prints_and_predicts(fit, tmp_path):
    fit.save(tmp_path / "fit")
    script = """import sys, jax, jaxroot
assert not {"formulaic", "pandas"} & set(sys.modules)
jax.config.update("jax_enable_x64", True)
fit = jaxroot.load(sys.argv[1])
print(fit, fit.predict({"x": [0.5], "u": [3], "g": ["c"]}))"""
    command = [sys.executable, "-X", "utf8", "-c", script, os.fspath(tmp_path / "fit")]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], encoding="utf-8")
    assert printed == f"{fit} {fit.predict({'x': [0.5], 'u': [3], 'g': ['c']})}\n"


def test_other_equations_and_gmm_are_saved(tmp_path):
    def moments(row, theta):
        return row - theta["mean"]

    found = jaxroot.gmm(moments, np.cos(np.c_[ROWS, 2 * ROWS]), {"mean": 0.0})
    found.save(tmp_path / "gmm.npz")
    again = load(tmp_path / "gmm.npz")
    assert repr(again) == repr(found) and again.theta == found.theta and again.j_df == 1


def test_the_users_functions_must_be_given_again(tmp_path):
    def log(values):
        return np.log(values) / np.log(base)

    base, shift = 3, 2.0  # noqa: F841 (the formula reads it)
    fit = estimate(models.least_squares(), FRAME, formula="x ~ log(u + shift) + g")
    fit.save(path := tmp_path / "fit.npz")
    with pytest.raises(ValueError, match=r"uses `log`.*transforms="):
        load(path)
    np.testing.assert_array_equal(
        load(path, transforms={"log": log}).predict(FRAME), fit.predict(FRAME)
    )


def edited(path, change, source=STORED):
    arrays = dict(np.load(source))
    document = json.loads(arrays["document"].tobytes())
    change(document)
    np.savez(path, **arrays | {"document": np.frombuffer(json.dumps(document).encode(), np.uint8)})
    return path


@pytest.mark.parametrize(
    "code",
    [
        "open('made', 'w')",
        "__import__('os').mkdir('made')",
        "np.save('made', x)",
        "x.to_csv('made')",
        "x.agg('to_csv', 0, 'made')",
        "I(x).values.tofile('made')",
        "x.__class__",
        "np.log.__self__",
        "contr.mro()",
        "(lambda: x)()",
        "[v for v in x]",
        "f'{x.name}'",
        "scale(x, _state={})",
    ],
)
def test_a_file_cannot_call_anything_else(tmp_path, monkeypatch, code):
    def change(document):
        document["fit"]["dict"]["formula"]["dict"]["factors"][0]["dict"]["text"] = code

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="not a known transform"):
        load(edited("edited.npz", change))
    assert os.listdir() == ["edited.npz"]


def test_remarks_are_strings_that_are_known_by_topic_and_not_by_wording(tmp_path):
    frame = FRAME.assign(z=FRAME.x + np.cos(ROWS) / 9, lone=1 * (ROWS == 0))
    fit = estimate(models.least_squares(), frame, formula="u ~ lone + [x ~ z] | g")
    absorbed, warning, strength = fit.remarks
    assert {type(x) for x in fit.remarks} == {str} and strength.startswith("First-stage F")
    fit.save(path := tmp_path / "fit.npz")

    def reword(document):
        document["fit"]["dict"]["remarks"] = {"tuple": ["<one>", "<two>", "<three>"]}

    old = edited(tmp_path / "old.npz", lambda d: d["fit"]["dict"].pop("topics"), path)
    new = edited(tmp_path / "new.npz", reword, path)
    assert load(old).remarks == (absorbed, warning, strength)
    for one in fit, load(old), load(new):
        assert [x in str(jaxroot.table(one)) for x in one.remarks] == [False, True, False]
        assert str(one).count("First-stage F") == (strength in one.remarks)
    assert jaxroot.pool([load(new), load(old)]).remarks[1:] == ("<two>", warning)


def test_damaged_and_newer_files_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"version 99 of the format.*Upgrade jaxroot"):
        load(edited(tmp_path / "newer.npz", lambda document: document.update(version=99)))
    np.savez(tmp_path / "pickled.npz", document=np.array([{}], object))
    whole = STORED.read_bytes()
    paths = [
        tmp_path / "pickled.npz",
        edited(tmp_path / "part.npz", lambda d: d["fit"]["dict"].clear()),
    ]
    for number, contents in enumerate([b"", whole[:-30], whole[:300] + b"\0" * 9 + whole[309:]]):
        paths.append(tmp_path / f"{number}.npz")
        paths[-1].write_bytes(contents)
    for path in paths:
        with pytest.raises(ValueError, match=rf"{path.name} is damaged.*save it again"):
            load(path)


def test_a_failed_save_leaves_the_old_file(fit, tmp_path):
    resource = pytest.importorskip("resource")
    (path := tmp_path / "fit").write_bytes(old := STORED.read_bytes())
    path.chmod(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert fit.aic  # whatever this compiles is cached while there is room
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            fit.save(link)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old and sorted(os.listdir(tmp_path)) == ["fit", "latest"]
    fit.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert path.read_bytes() != old and repr(load(path)) == repr(fit)


def test_a_result_keeps_its_own_arrays():
    X, y, ids = np.cos(np.c_[ROWS, 2 * ROWS]), np.sin(ROWS**2), ROWS % 8
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))

    def fits():
        return [
            estimate(models.least_squares(), jaxroot.Absorbed((X, y), ids), clusters=ids),
            estimate(models.least_squares(), (X, y), clusters=ids, mesh=mesh),
        ]

    wanted, found = [fit.bootstrap(draws=9, refit=False).cov for fit in fits()], fits()
    X[:], y[:], ids[:] = 1, 2, 3
    np.testing.assert_array_equal(
        [fit.bootstrap(draws=9, refit=False).cov for fit in found], wanted
    )
