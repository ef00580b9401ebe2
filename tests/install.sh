#!/usr/bin/env bash
# Installs jaxsample with no extras, outside the checkout, and runs the README's example: from a
# built wheel, then from a git URL of the last commit.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

sed -n '/^```python$/,/^```$/{/^```/!p}' "$checkout/README.md" > example.py
cat >> example.py <<'END'
import sys

assert result.ok and js.__file__.startswith(sys.prefix)
assert js.qmc.sobol(jax.random.key(0), 8, 50).shape == (8, 50), "the package's data are missing"
coin = lambda: numpyro.sample("coin", dist.Bernoulli(jax.nn.sigmoid(numpyro.sample("x", dist.Normal()))))
for extra, call in {
    "funsor": lambda: js.from_numpyro(coin),
    "arviz-base": result.to_arviz,
    "matplotlib": lambda: js.plot.trace(result),
    "orbax-checkpoint": lambda: js.mcmc.read_draws("."),
}.items():
    try:
        call()
    except ImportError as error:
        assert f"pip install {extra}" in str(error), error
    else:
        raise AssertionError(f"{extra} was installed")
END

pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
"${PYTHON:-python3}" -m venv venv
pip wheel --no-deps --wheel-dir built "$checkout"
for source in built/*.whl "git+file://$checkout"; do
  pip uninstall --yes jaxsample
  pip install --no-compile "$source"
  venv/bin/python example.py > /dev/null
  echo "The README's example runs when installed from $source."
done
