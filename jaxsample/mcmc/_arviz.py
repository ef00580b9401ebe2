"""Export to ArviZ."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, PyTree

from jaxsample._core.extras import import_extra
from jaxsample._core.report.names import named_leaves
from jaxsample._core.tracing.jaxprs import TRACING
from jaxsample.targets._shared import Model

_ARVIZ_NAMES = {"log_density": "lp", "acceptance": "acceptance_rate", "diverged": "diverging"}


def to_arviz(
    draws: PyTree,
    stats: dict[str, Array],
    source: Any,
    log_likelihood: bool | Callable[[PyTree], PyTree],
) -> Any:
    from_dict = import_extra("arviz_base", "to_arviz()").from_dict
    groups = {
        "posterior": named_leaves(draws),
        "sample_stats": {_ARVIZ_NAMES[name]: values for name, values in stats.items()},
    }
    if log_likelihood:
        pointwise = _pointwise(source, log_likelihood)
        # One chain at a time, so that the likelihood's intermediates stay small.
        values = jax.lax.map(lambda chain: jax.vmap(pointwise)(chain), draws)
        groups["log_likelihood"] = named_leaves(
            values if isinstance(values, dict) else {"y": values}
        )
    # The filters are shared by all threads.
    with TRACING, warnings.catch_warnings():
        # ArviZ suspects swapped axes when chains outnumber draws, which is usual here.
        warnings.filterwarnings("ignore", message=".*[Mm]ore chains|.*chain dimension to be longer")
        return from_dict(jax.device_get(groups))


def _pointwise(source: Any, request: Any) -> Callable[[PyTree], PyTree]:
    if callable(request):
        return request
    if not isinstance(source, Model):
        raise TypeError(
            "log_likelihood=True needs a NumPyro model. For a log density, pass a function from "
            "one draw to the log likelihood of each observation."
        )
    return source.log_likelihood
