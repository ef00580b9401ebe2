import os

import pytest
from jaxtyping import install_import_hook

from tests import typechecker

# Shapes in annotations are checked where no user's input arrives: the public functions have to
# answer bad input with their own messages.
CHECKED = {
    "decoding": ["_blocks", "_race", "_rejection", "_search", "_shortlist"],
    "diagnostics": ["_ranks", "_screen"],
    "direct": ["_bound", "_cells"],
    "estimate": ["_moments", "_verdict", "_weighted"],
    "mcmc": ["_flat", "_history", "_hmc_tuning", "_metric", "_step_size", "_trajectory"],
    "random": ["_threefry", "_transforms"],
    "weights": ["_shares"],
}
install_import_hook(
    [f"jaxsample.{package}.{name}" for package, names in CHECKED.items() for name in names],
    f"{typechecker.__name__}.check",
)


def pytest_configure(config):
    # A false alarm on a healthy run fails the test that raised it.
    config.addinivalue_line("filterwarnings", "error::jaxsample.SamplingWarning")


@pytest.fixture
def real_data():
    if not os.environ.get("JAXSAMPLE_DATA"):
        pytest.skip("JAXSAMPLE_DATA does not name the folder of real data")
