"""Two real processes, joined by `jax.distributed` on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest


@pytest.mark.slow(optimised=False)
def test_two_processes_give_the_exact_answers(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.test_processes", address, str(index), tmp_path],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for index in range(2)
    ]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def check_on_each_process(folder):
    # Imported late, as making an array would start JAX on its own.
    from jax.experimental.multihost_utils import process_allgather

    import jaxsample as js
    from tests.helpers import KEY, assert_moments
    from tests.smc import kalman
    from tests.test_mesh import COVARIANCE, MEAN, NORMAL, assert_near, sample

    mesh = jax.devices()
    assert (len(mesh), jax.local_device_count()) == (2, 1)
    result = sample(mesh, num_warmup=160, num_draws=300)
    assert result.ok
    if jax.process_index() == 0:
        assert "call .summary() on all" in repr(result)
    draws = process_allgather(result.draws["x"], tiled=True)
    assert_moments(draws, MEAN, COVARIANCE)
    assert len(np.unique(draws[:, -1], axis=0)) == 64

    sample(mesh, num_warmup=160, num_draws=100, checkpoint=folder)
    resumed = sample(mesh, num_draws=300, checkpoint=folder, store="host")
    np.testing.assert_array_equal(resumed.draws["x"], draws)
    with pytest.raises(ValueError, match="given different keys"):
        sample(mesh, jax.random.key(jax.process_index()))
    with pytest.raises(ValueError, match="given different keys"):
        sample(mesh, num_draws=100 + jax.process_index())
    with pytest.raises(ValueError, match="given different keys"):
        js.estimate.integrate(KEY, lambda x: x + 0.5 * jax.process_index(), 0, 1, 99, mesh=mesh)

    y, u = kalman.series()
    filtered = js.smc.particle_filter(KEY, kalman.MODEL, y, u, mesh=mesh)
    assert_near(
        filtered.log_evidence, filtered.log_evidence_stderr, kalman.exact(y, u).log_evidence
    )
    tempered = js.smc.temper(KEY, NORMAL, lambda x: x[0], kernel=js.mcmc.RandomWalk(), mesh=mesh)
    assert_near(tempered.log_evidence, tempered.log_evidence_stderr, MEAN[0] + COVARIANCE[0, 0] / 2)
    integral = js.estimate.integrate(
        KEY, jnp.sin, 0, np.pi, 10**6, mesh=mesh, progress=jax.process_index() == 0
    )
    assert_near(integral.value, integral.stderr, 2)


if __name__ == "__main__":
    address, index, folder = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    check_on_each_process(folder)
