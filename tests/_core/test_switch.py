import os
import subprocess
import sys

import pytest

SCRIPT = """
import jax, jax.numpy as jnp, numpy as np
import jaxsample as js
from jaxsample._core.tracing.functions import trace_function
from jaxsample._core.xla.batch_last import vmap_last
from jaxsample._core.xla.parts import call_on_parts

def text(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text()

def total(x):
    return x.sum()

keys, rows = [], np.ones((3, 16), "f")
model = js.smc.StateSpaceModel(
    lambda key: keys.append(key.dtype) or 0.0, lambda key, x, u: jnp.sin(x), lambda y, x, u: -x * x
)
filtering = text(lambda y: js.smc.particle_filter(jax.random.key(0), model, y).mean, np.zeros(3))
softplus = trace_function("f", lambda x: jax.nn.softplus(x).sum(), rows[:, 0])
density = text(lambda x: js.mcmc.log_densities(softplus, x), rows)
summed, first = (trace_function("f", f, rows[:, 0]) for f in (total, lambda x: x[0] * 2))
parts = text(lambda *x: call_on_parts(first, x), *rows[:, 0])
as_written = (
    "stablehlo.sine" in filtering,
    keys[0] == jax.random.key(0).dtype,
    "log_plus_one" in density,
    "reduce" in density,
    "reduce" in text(lambda x: vmap_last(summed, [True], x), rows),
    "concatenate" in parts,
)
print(*as_written)
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize(("setting", "as_written"), [("0", "True"), ("1", "False")])
def test_one_switch_turns_every_rewrite_off(setting, as_written):
    environment = os.environ | {"JAXSAMPLE_REWRITE": setting}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert printed.split() == [as_written] * 6
