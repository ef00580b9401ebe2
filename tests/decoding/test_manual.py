import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxsample.decoding import _sample


@pytest.mark.slow
def test_the_manuals_code_runs_and_no_row_fails():
    page = (Path(__file__).parents[2] / "docs" / "decoding.md").read_text(encoding="utf-8")
    blocks, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, names)
        assert names["result"].ok.all()


def test_the_docstrings_examples():
    outcome = doctest.testmod(_sample, extraglobs={"jax": jax, "jnp": jnp})
    assert outcome.attempted
    assert not outcome.failed
