import re

import numpy as np
import pytest

from tests.examples.running import run

pytestmark = pytest.mark.slow


@pytest.mark.slow(optimised=False)
def test_the_tour_draws_its_picture(tmp_path):
    assert "NOT OK" not in run("direct_tour.py", tmp_path / "tour.png")
    assert (tmp_path / "tour.png").stat().st_size > 20_000


def test_even_points_find_pi_faster(tmp_path):
    slopes = dict(
        re.findall(r"^(\w+) .* n\^(\S+)$", run("estimate_pi.py", tmp_path / "pi.png"), re.MULTILINE)
    )
    assert float(slopes["sobol"]) < -0.65 < float(slopes["plain"]) < -0.35


@pytest.mark.slow(optimised=False)
def test_only_the_right_estimate_of_the_rare_event_is_ok():
    output = run("rare_event.py")
    assert re.findall(r": (ok|NOT OK):", output) == ["NOT OK", "NOT OK", "ok"]
    np.testing.assert_allclose(float(output.split()[-2]), 9.866e-10, rtol=0.01)


def test_only_the_clipped_estimate_misses_the_policys_value():
    first, *lines = run("off_policy.py").splitlines()
    for line in lines:
        value, _, stderr, *_ = line.split()
        assert (abs(float(value) - float(first.split()[2])) > 4 * float(stderr)) == (
            "biased" in line
        )
