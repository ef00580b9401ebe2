import functools
from typing import Self

from beartype import beartype

from jaxsample._core.platform import is_eager


def check(function):
    """beartype, under a trace. Outside one, some bodies run on NumPy's arrays."""
    # It cannot resolve `Self` on a method alone.
    if function.__annotations__.get("return") is Self:
        del function.__annotations__["return"]
    checked = beartype(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        return (function if is_eager() else checked)(*args, **kwargs)

    return call
