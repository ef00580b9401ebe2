import itertools
import re

import jax
import numpy as np
import pytest

import jaxsample as js
from tests.examples.running import run
from tests.helpers import KEY, assert_mean

pytestmark = pytest.mark.slow


def numbers(pattern, text):
    return np.array(re.findall(pattern, text), float)


@pytest.mark.slow(optimised=False)
def test_a_small_lattice_matches_enumeration(example):
    ising, temperature = example("ising"), 2.5
    spins = np.array(list(itertools.product((-1, 1), repeat=16))).reshape(-1, 4, 4)
    energies = -(spins * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2))).mean((1, 2))
    chances = np.exp(-16 * energies / temperature)
    kernel = ising.checkerboard(temperature)
    result = js.mcmc.sample(KEY, None, ising.aligned(4), kernel=kernel, judge=ising.observe)
    seen = jax.vmap(jax.vmap(ising.observe))(result.draws)
    assert_mean(seen["energy"], np.average(energies, weights=chances))
    assert_mean(seen["magnetisation"], np.average(abs(spins.mean((1, 2))), weights=chances))


def test_the_ising_example_finds_onsagers_values(tmp_path):
    output = run("ising.py", tmp_path / "ising.png")
    rows = {row[0]: row[1:] for row in numbers(r"(\d\.\d\d) +(-\S+) +(\S+)", output)}
    assert rows[2.0] == pytest.approx([-1.7456, 0.9113], abs=0.003)
    assert rows[3.0][0] == pytest.approx(-0.8173, abs=0.003)
    assert (tmp_path / "ising.png").stat().st_size > 0


@pytest.mark.slow(optimised=False)
def test_the_network_matches_enumeration():
    mean, error, exact = numbers(r"= (\S+) \+- (\S+); exactly (\S+)", run("bayes_network.py")).T
    assert len(mean) == 3
    assert np.all(abs(mean - exact) < 4.2 * error)


@pytest.mark.slow(optimised=False)
def test_both_evidences_match_their_closed_forms():
    output = run("compare_models.py")
    value, error, exact = numbers(r"evidence (\S+) \+- (\S+); exactly (\S+)", output).T
    assert len(value) == 2
    assert np.all(abs(value - exact) < 4.1 * error)


def test_the_mixtures_means_are_found(tmp_path):
    output = run("mixture_assignments.py", tmp_path / "mixture.png")
    mean, sd = numbers(r"means\[\d\] +(\S+) +(\S+)", output).T
    assert np.all(abs(mean - [-3, 0.5, 4]) < 4 * sd)
