"""What `sample` returns."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_count, is_concrete
from jaxsample._core.numerics.float64 import float64_note, kept_wide, precision_of
from jaxsample._core.parallel.devices import is_readable
from jaxsample._core.report.problems import Checked
from jaxsample._core.struct import static
from jaxsample._core.trees import dimension_of
from jaxsample.diagnostics import Summary
from jaxsample.mcmc._arviz import to_arviz
from jaxsample.mcmc._checks.superchains import superchains_of
from jaxsample.mcmc._checks.verdict import MOST_DIVERGENT_SHARE
from jaxsample.mcmc._driver.moments import Moments
from jaxsample.mcmc._tables import summary_of, unwrapped
from jaxsample.targets._shared import Model

_MOST_PRINTED = 12


class Result(Checked):
    """Draws, with a verdict in `ok`, `problems` and `check()`. It prints as a short table.

    Attributes:
        draws: like one position, or what `keep` chose, with every leaf chain x draw x ....
        moments: with `store="moments"`, these stand in for `draws` and `stats`.
        stats: `log_density` (in unconstrained space), `acceptance` and, for HMC, `diverged`, at
            each kept draw.
        acceptance_rate, num_divergences: over all steps after warm-up, kept or not.
        tuning: what the kernel learned in warm-up.
        outputs: the kernel's own results, which are attributes too.
        num_groups: chain i is independent of all but those with the same i % num_groups.
        num_chains, num_warmup, num_draws, thin, batch_size: the sizes that were used. Given to
            `sample` with the same key, they reproduce the draws.
        stop_reason: why a run that chose its own length ended; else None.
        float64_reason: why the run was made in float64, if the library chose that. Its real
            arrays are then NumPy's.
        has_drawn_tails_in: whether the chains moved in the arcsinh of heavy-tailed variables. The
            draws are still the user's own, but `stats` and `tuning` are of those.
        reparameterized: the variables that were rescaled to remove their funnels. The same
            holds for those.
        angles: the variables that were sampled on the circle.
    """

    draws: PyTree
    stats: dict[str, Array]
    moments: Moments | None
    acceptance_rate: Array
    num_divergences: Array
    tuning: Any
    outputs: dict[str, Array]
    source: Any
    num_chains: int = static()
    num_warmup: int = static()
    num_draws: int = static()
    thin: int = static()
    batch_size: int | None = static()
    num_groups: int = static()
    scattered: bool = static()
    keeps_all: bool = static()
    stop_reason: str | None = static()
    angles: tuple[str, ...] = static()
    reparameterized: tuple[str, ...] = static()
    float64_reason: str | None = static(default=None)
    has_drawn_tails_in: bool = static(default=False)

    def __getattr__(self, name: str) -> Array:
        if name not in vars(self).get("outputs", ()):
            raise AttributeError(f"The result has no {name!r}.")
        return self.outputs[name]

    @property
    def superchains(self) -> np.ndarray | None:
        """Each chain's superchain, for nested R-hat; None for few chains or given starts."""
        return superchains_of(self.num_chains) if self.scattered else None

    def summary(self) -> Summary:
        """Mean, sd, 95% interval, MCSE, ESS and R-hat of every quantity, from all the draws.

        Angles are taken within half a turn of their mean direction, so they may pass pi.
        """
        self._require_single_run("summary")
        with precision_of(self.float64_reason):
            if self.moments is not None:
                return kept_wide(self.moments.summary())
            return kept_wide(self._summary_of_draws())

    def samples(self, n: int | None = None, *, deterministic: bool = False) -> PyTree:
        """`n` draws (default: all) on one leading axis, spread evenly over chains and time.

        They suit NumPyro's `Predictive` and `log_likelihood`. Deterministic sites are left out
        unless asked for, because `log_likelihood` would reuse them on new data.
        """
        self.require_draws("samples")
        total = self.num_chains * self.num_draws
        n = total if n is None else as_count("n", n)
        if n > total:
            raise ValueError(f"n is {n}, but there are only {total} draws. Raise num_draws.")
        draws = self.draws
        if isinstance(self.source, Model) and self.keeps_all and not deterministic:
            draws = {name: draws[name] for name in self.source.sites.latent}
        index = np.arange(n)
        chain, draw = index % self.num_chains, index * self.num_draws // n
        return jax.tree.map(lambda leaf: leaf[chain, draw], draws)

    def to_arviz(self, log_likelihood: bool | Callable[[PyTree], PyTree] = False) -> Any:
        """The draws and sampler statistics as an `xarray.DataTree`, for ArviZ.

        Args:
            log_likelihood: True adds the pointwise log likelihood of a NumPyro model's observed
                sites. For other targets, pass a function from one draw to those values.
        """
        self.require_draws("to_arviz", whole=log_likelihood is True)
        with precision_of(self.float64_reason):
            return to_arviz(self.draws, self.stats, self.source, log_likelihood)

    def __repr__(self) -> str:
        thinned = f" (1 in {self.thin} steps)" if self.thin > 1 else ""
        sizes = (
            f"{self.num_chains} chains x {self.num_draws} draws{thinned} after "
            f"{self.num_warmup} warm-up steps"
        )
        if not is_concrete(self.checks):
            return f"Result of {sizes}, traced"
        if np.ndim(self.ok):
            return f"{np.size(self.ok)} runs of {sizes}: {int(np.sum(self.ok))} ok"
        with precision_of(self.float64_reason):
            table = self._table()
        lines = [
            f"{'ok' if self.ok else 'NOT OK'}: {sizes}; acceptance {self.acceptance_rate:.2f}, "
            f"{self.num_divergences} divergences",
            table,
        ]
        if numbers := [f"{k} {v:.6g}" for k, v in self.outputs.items() if not np.ndim(v)]:
            lines.append(", ".join(numbers))
        return "\n".join([*lines, *self.problems, *filter(None, self._notes())])

    def _notes(self) -> Iterator[str | None]:
        if self.ok and self.num_divergences:
            share = int(self.num_divergences) / (self.num_chains * self.num_draws * self.thin)
            yield (
                f"The divergences are {100 * share:.2g}% of the transitions. That passes, as it is "
                f"not clearly over {MOST_DIVERGENT_SHARE:.1%}: some steps are far smaller, so "
                "chains enter the narrow parts too, and those hold about that share of the mass."
            )
        yield float64_note(self.float64_reason).strip()
        if self.reparameterized:
            sites = ", ".join(self.reparameterized)
            yield f"To remove funnels, warm-up reparameterized {sites}."
        if self.has_drawn_tails_in:
            yield "To reach heavy tails, the chains moved in the arcsinh of those variables."
        yield self.stop_reason

    def _summary_of_draws(self, most: int | None = None) -> Summary:
        draws = unwrapped(self.draws, self.angles)
        return summary_of(draws, self.superchains, self.num_groups, most)

    def _require_single_run(self, method: str) -> None:
        if np.ndim(self.acceptance_rate):
            raise ValueError(
                f"{method}() needs one run, but this result holds a batch from vmap. Pick one with "
                "jax.tree.map(lambda leaf: leaf[i], result)."
            )

    def require_draws(self, method: str, whole: bool = False) -> None:
        self._require_single_run(method)
        if self.moments is not None or (whole and not self.keeps_all):
            lacking = "keep=" if self.moments is None else "store='moments'"
            raise ValueError(
                f"{method}() needs draws that were left out. Sample without {lacking}."
            )

    def _table(self) -> str:
        if self.moments is not None:
            table, count = self.moments.summary(), dimension_of(self.moments.mean)
            table = jax.tree.map(lambda column: column[:_MOST_PRINTED], table)
            table = table.replace(names=table.names[:_MOST_PRINTED])
        elif is_readable(self.draws):
            table = self._summary_of_draws(_MOST_PRINTED)
            count = dimension_of(self.draws) // (self.num_chains * self.num_draws)
        else:
            # Often only one process prints, and it would wait for the others for ever.
            return "The draws are on several processes. For a table, call .summary() on all."
        hidden = count - len(table.names)
        return repr(table) + f"\n... and {hidden} more in .summary()" * (hidden > 0)
