"""Does a new advertisement get more clicks? Bayesian logistic regression, checked against NUTS.

    python examples/click_through.py
    python examples/click_through.py visits.csv clicked --treatment new_ad

Every other column of the file is a predictor. The lift is the relative gain in the outcome's rate
if every row had the treatment, over if none had.
"""

import argparse
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from regression_table import TableError, folded, read_table

import jaxsample as js


def simulate(num_visits: int = 4000) -> tuple[pd.DataFrame, np.ndarray, float]:
    """Visits, whether each clicked, and the true lift of the new advertisement."""
    rng = np.random.default_rng(0)
    visits = pd.DataFrame(
        {
            "new_ad": rng.integers(0, 2, num_visits),
            "mobile": rng.random(num_visits) < 0.6,
            "age": rng.normal(40, 12, num_visits).round(),
            "earlier_visits": rng.poisson(2, num_visits),
        }
    ).astype(float)
    baseline = -1.6 + 0.3 * visits.mobile - 0.02 * visits.age + 0.15 * visits.earlier_visits
    old, new = (1 / (1 + np.exp(-(baseline + effect))) for effect in (0.0, 0.35))
    clicked = rng.random(num_visits) < np.where(visits.new_ad, new, old)
    return visits, clicked.astype(float), new.mean() / old.mean() - 1


def model(predictors: np.ndarray, outcome: np.ndarray) -> None:
    intercept = numpyro.sample("intercept", dist.Normal(0, 5))
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([predictors.shape[1]]))
    logits = intercept + jnp.dot(predictors, weights)
    numpyro.sample("outcome", dist.Bernoulli(logits=logits), obs=outcome)


def lift_draws(result: js.mcmc.Result, predictors: np.ndarray, column: int) -> np.ndarray:
    """The lift under each of 4,000 draws. `column` holds the treatment, as two values."""
    untreated, treated = predictors.copy(), predictors.copy()
    untreated[:, column], treated[:, column] = np.unique(predictors[:, column])

    def lift(draw: dict[str, jax.Array]) -> jax.Array:
        old, new = (
            jax.nn.sigmoid(draw["intercept"] + jnp.dot(rows, draw["weights"])).mean()
            for rows in (untreated, treated)
        )
        return new / old - 1

    return np.asarray(jax.lax.map(lift, result.samples(4000), batch_size=100))


def choose_treatment(table: pd.DataFrame, name: str | None) -> str | None:
    """The named column, or else the first with two values."""
    two_valued = [column for column in table if table[column].nunique() == 2]
    if name is None:
        return next(iter(two_valued), None)
    named = [column for column in two_valued if folded(column) == folded(name)]
    # Text with two values has become one indicator, such as "advert=new".
    named = named or [each for each in two_valued if folded(each).startswith(f"{folded(name)}=")]
    if len(named) != 1:
        raise TableError(f"--treatment must be one of the columns with two values, {two_valued}.")
    return named[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="a table with a header row; default: simulated data")
    parser.add_argument("outcome", nargs="?", help="its column of 0/1, yes/no or true/false")
    parser.add_argument("--treatment", help="the column whose lift is wanted")
    options = parser.parse_args()
    if options.csv and not options.outcome:
        parser.error("name the outcome column after the file")
    # A terminal may lack the letters of a column's name.
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.csv:
            (table, outcome), true_lift = read_table(options.csv, options.outcome), None
        else:
            table, outcome, true_lift = simulate()
        treatment = choose_treatment(table, options.treatment)
    except TableError as error:
        sys.exit(f"error: {error}")

    predictors = ((table - table.mean()) / table.std()).to_numpy()
    print(f"{len(table):,} rows, {outcome.mean():.1%} positive. The weights are per sd of:")
    print(
        ", ".join(f"[{index}] {name}" for index, name in enumerate(table)), end="\n\n", flush=True
    )

    began = time.perf_counter()
    target = js.from_numpyro(model, predictors, outcome)
    result = js.mcmc.sample(jax.random.key(0), target)
    first_seconds = time.perf_counter() - began
    began = time.perf_counter()
    js.mcmc.sample(jax.random.key(1), target)
    second_seconds = time.perf_counter() - began
    print(result.summary(), f"\nok: {result.ok}\n")

    if treatment is None:
        print("No predictor has just two values, so there is no lift to report.\n")
    else:
        lift = lift_draws(result, predictors, list(table).index(treatment))
        lower, upper = np.quantile(lift, [0.025, 0.975])
        truth = "" if true_lift is None else f"; the true lift is {true_lift:+.1%}"
        print(
            f"Lift of {treatment}: {lift.mean():+.1%}, 95% credible interval {lower:+.1%} to "
            f"{upper:+.1%}{truth}.\n",
            flush=True,
        )

    check = js.mcmc.cross_check(jax.random.key(2), target, result)
    print(check, end="\n\n")
    ess = float(result.summary().ess_bulk.min())
    nuts_ess = float(js.diagnostics.summary(check.nuts_draws).ess_bulk.min())
    print(
        f"jaxsample:        {first_seconds:.1f} s with compilation, for a bulk ESS of {ess:,.0f} "
        f"({second_seconds:.1f} s once compiled)\n"
        f"Cross-check NUTS: {check.nuts_seconds:.1f} s with compilation, "
        f"for a bulk ESS of {nuts_ess:,.0f}"
    )


if __name__ == "__main__":
    main()
