"""On two simulated devices, which need a process of their own."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsample as js


@pytest.mark.slow
def test_sharded_inputs_give_the_same_tokens():
    subprocess.run(
        [sys.executable, __file__], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, check=True
    )


def compare():
    logits = np.random.default_rng(0).standard_normal((4, 2, 300), "f")
    keys, top_k = jax.random.split(jax.random.key(0), 4), np.array([0, 1, 10, 100])
    rows = PartitionSpec("devices")

    def sample(keys, logits, top_k):
        return js.decoding.sample(
            keys, logits[:, 0], top_k=top_k, top_p=0.5, log_probs="filtered"
        ).tokens

    def verify(keys, logits, top_k):
        target = js.decoding.filter_logits(logits, top_k=top_k[:, None])
        return js.decoding.verify(keys, top_k[:, None], None, target).tokens

    def generate(keys, logits, top_k):
        def step(cache, token):
            return cache[token % 2] * np.linspace(0, 1, 300), cache

        return js.decoding.generate(keys, step, logits, top_k[:, None], 3, top_k=top_k).tokens

    for function, kind in (
        (generate, AxisType.Auto),
        (verify, AxisType.Explicit),
        (sample, AxisType.Explicit),
    ):
        expected = function(keys, logits, top_k)
        mesh = jax.make_mesh((2,), ("devices",), (kind,))
        arguments = jax.device_put((keys, logits, top_k), NamedSharding(mesh, rows))
        mapped = jax.jit(
            jax.shard_map(
                function,
                mesh=mesh,
                in_specs=rows,
                out_specs=rows,
                check_vma=function is not generate,
            )
        )
        np.testing.assert_array_equal(mapped(*arguments), expected)
        tokens = function(*arguments)
        np.testing.assert_array_equal(tokens, expected)
        assert kind == AxisType.Auto or tokens.sharding.spec[0] == "devices"

    by_token = jax.device_put(logits, NamedSharding(mesh, PartitionSpec(None, None, "devices")))
    np.testing.assert_array_equal(sample(keys, by_token, top_k), sample(keys, logits, top_k))


if __name__ == "__main__":
    compare()
