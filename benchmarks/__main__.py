import argparse

from benchmarks import (
    chains,
    decoding,
    devices,
    diffusion,
    direct,
    efficiency,
    estimators,
    filters,
    first_calls,
    gradients,
    hard_posteriors,
    hard_targets,
    long_runs,
    noise,
    robots,
    sweeps,
    workarounds,
)
from benchmarks.harness import print_setting

SUITES = {
    "noise": noise.run,
    "random_walk": chains.random_walk,
    "scaling": chains.scaling,
    "posteriors": efficiency.ess_per_second,
    "diagnostics": efficiency.diagnostics_cost,
    "first_calls": first_calls.run,
    "cold_start": efficiency.cold_start,
    "hard_posteriors": hard_posteriors.run,
    "five_keys": hard_posteriors.five_keys,
    "long_paths": hard_posteriors.long_paths,
    "decoding": decoding.run,
    "decoding_sizes": decoding.sizes,
    "direct": direct.run,
    "direct_sizes": direct.sizes,
    "motion": robots.motion,
    "filters": filters.run,
    "mppi": robots.mppi,
    "gradients": gradients.run,
    "estimators": estimators.run,
    "diffusion": diffusion.run,
    "solvers": diffusion.accuracy,
    "gibbs": hard_targets.gibbs,
    "ensemble": hard_targets.ensemble,
    "tempering": hard_targets.tempering,
    "sweep": sweeps.run,
    "moments": long_runs.memory,
    "checkpoints": long_runs.checkpoints,
    "processes": devices.processes,
    "cores": devices.cores,
    "workarounds": workarounds.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Print benchmark tables in Markdown.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    suites = parser.parse_args().suites or list(SUITES)
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}")
    print_setting()
    for suite in suites:
        print(f"\n## {suite}\n", flush=True)
        SUITES[suite]()


if __name__ == "__main__":
    main()
