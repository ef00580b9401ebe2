import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core.report.problems import Checked, announce, blank_if, doubtful, invalid


def judged(x):
    result = Checked((doubtful(x > 1, "{x:.0f} is large", x=x), invalid(x > 9, "far too large")))
    announce(result)
    return result


def test_a_healthy_result_says_nothing():
    result = judged(jnp.array(0.0))
    result.check()
    assert result.ok
    assert result.problems == []


def test_a_doubtful_result_warns_and_check_raises():
    with pytest.warns(js.SamplingWarning, match="2 is large"):
        result = judged(jnp.array(2.0))
    assert not result.ok
    with pytest.raises(js.SamplingError, match="2 is large"):
        result.check()


def test_an_invalid_result_raises():
    with pytest.raises(js.SamplingError, match="far too large"):
        judged(jnp.array(10.0))


def test_traced_runs_keep_their_own_flags_and_messages():
    result = jax.jit(jax.vmap(judged))(jnp.array([0.0, 2.0, 10.0]))
    assert result.ok.tolist() == [True, False, False]
    assert result.problems == [
        "Run [2]: far too large",
        "Run [1]: 2 is large",
        "Run [2]: 10 is large",
    ]


def test_messages_cannot_be_read_under_a_trace():
    with pytest.raises(TypeError, match=r"Use \.ok there"):
        jax.jit(lambda x: judged(x).problems)(1.0)


def test_blanks_by_dtype():
    real, index = blank_if(jnp.array(True), (jnp.ones(()), jnp.ones((), int)))
    assert np.isnan(real)
    assert index == -1
