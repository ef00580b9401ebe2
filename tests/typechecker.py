from typing import Self

from beartype import beartype


def check(function):
    """beartype, except that it cannot resolve `Self` on a method alone."""
    if function.__annotations__.get("return") is Self:
        del function.__annotations__["return"]
    return beartype(function)
