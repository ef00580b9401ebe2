import pytest

from jaxsample.diagnostics import _quantities


@pytest.fixture(params=["NumPy", "compiled"])
def each_namespace(request, monkeypatch):
    """Draws this few would otherwise never be compiled."""
    if request.param == "compiled":
        monkeypatch.setattr(_quantities, "_suits_numpy", lambda leaves: False)
