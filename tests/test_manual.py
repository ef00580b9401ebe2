import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["control", "decoding", "direct", "estimates", "filters", "robots"]
)
def test_a_pages_code_runs_and_is_ok(page):
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    blocks, names = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, names)
        assert "result" not in names or names["result"].ok.all()
    assert "result" in names


@pytest.mark.parametrize(
    "module",
    [
        "control._weights",
        "decoding._sample",
        "qmc._sobol",
        "weights._normalize",
        "weights._resample",
    ],
)
def test_the_docstrings_examples(module):
    outcome = doctest.testmod(
        importlib.import_module(f"jaxsample.{module}"), extraglobs={"jax": jax, "jnp": jnp}
    )
    assert outcome.attempted
    assert not outcome.failed
