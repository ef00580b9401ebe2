"""Counts of the programs that XLA compiles for an H100. `make census` installs its compiler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import robots
from benchmarks.gpu.census import LOGITS, ROWS, census

pytestmark = [pytest.mark.slow, pytest.mark.census, pytest.mark.usefixtures("real_data")]
ONE_READ = 4 * LOGITS.size


@functools.cache
def ours(name):
    return census(ROWS[name].ours, *ROWS[name].shapes)


def plain(name):
    return census(ROWS[name].plain, *ROWS[name].shapes)


def test_the_counts_of_known_programs():
    def looped(key, x, num_turns=None):
        turns = 7 if num_turns is None else num_turns
        return jax.lax.fori_loop(0, turns, lambda _, x: jnp.sin(x), x)

    x = jax.ShapeDtypeStruct((10**6,), np.float32)
    assert census(lambda key, x: 2 * x[:1000], x).counts == (1, 0, 8000)
    known, unknown = census(looped, x), census(looped, x, jax.ShapeDtypeStruct((), np.int32))
    assert (known.counts.waits, unknown.counts.waits) == (0, 1)
    assert round((known.counts.bytes - unknown.counts.bytes) / 8e6) == 6


def test_noise_takes_one_pass():
    assert ours("10⁸ normals").counts.bytes < 1.001 * 4e8
    assert ours("10⁸ normals").temporary_bytes < 1e4


@pytest.mark.parametrize("name", robots.MOTIONS)
def test_motion_moves_fewer_bytes_than_plain_jax(name):
    assert ours(name).counts.bytes < plain(name).counts.bytes


@pytest.mark.parametrize(("name", "reads"), [("Temperature", 2.1), ("Top-k, then top-p", 1.5)])
def test_a_token_takes_few_reads_and_no_wait(name, reads):
    assert ours(name).counts.bytes < reads * ONE_READ
    assert ours(name).counts.waits == 0
    assert ours(name).counts.launches <= 25


def test_top_p_moves_a_quarter_of_the_sorts_bytes():
    assert ours("Top-p").counts.bytes < plain("Top-p").counts.bytes / 4


def test_a_block_of_random_walk_waits_once_and_takes_fewer_launches_than_blackjax():
    own, peer = ours("RandomWalk").counts, plain("RandomWalk").counts
    assert own.waits == 1
    assert own.launches < 0.6 * peer.launches
    assert own.bytes < peer.bytes
