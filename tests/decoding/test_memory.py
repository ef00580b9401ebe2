import jax
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("shape", "dtype", "extras"),
    [
        ((32, 128_256), "bfloat16", False),
        ((32, 50_257), "float32", True),
        ((100_000, 100), "float32", False),
        pytest.param((8, 262_144), "float32", True, marks=pytest.mark.slow),
    ],
)
def test_working_memory_is_within_twice_the_logits(shape, dtype, extras):
    def sample(logits, p, k, history):
        adjustments = {"bias": logits[0], "frequency_penalty": p, "output_tokens": history}
        options = adjustments | {"log_probs": "filtered", "top_n": 5} if extras else {}
        return js.decoding.sample(KEY, logits, top_k=k, top_p=p, **options)

    arguments = jax.ShapeDtypeStruct(shape, dtype), 0.9, 50, np.zeros(100, np.int32)
    memory = jax.jit(sample).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 2 * 4 * np.prod(shape)


@pytest.mark.slow(optimised=False)
def test_many_keys_share_the_work_on_their_logits():
    def sample(key, logits):
        return js.decoding.sample(key, logits, top_p=0.9, log_probs="filtered")

    logits = jax.ShapeDtypeStruct((32, 50_257), "float32")
    program = jax.jit(jax.vmap(sample, (0, None))).lower(jax.random.split(KEY, 256), logits)
    assert program.compile().memory_analysis().temp_size_in_bytes < 50e6
