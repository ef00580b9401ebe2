import argparse
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax

from benchmarks import decoding, gradients, robots
from benchmarks.gpu import posteriors, throughput
from benchmarks.gpu.turns import Job, take_turns
from benchmarks.harness import print_header, print_row, print_setting

PARTS = ("contract", "throughput", "posteriors", "first_answer")
_BYTES_PER_PROCESS = 3.5e9
_REHEARSAL_SHRINK = 50


def main() -> None:
    parser = argparse.ArgumentParser(description="Test and time jaxsample on a GPU.")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="benchmarks with one of these words"
    )
    parser.add_argument("--rehearse", action="store_true", help="at small sizes, with no GPU")
    parser.add_argument("--processes", type=int, help="how many jobs compile side by side")
    arguments = parser.parse_args()
    parts, words = arguments.parts or PARTS, arguments.only
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}")
    # Or the first process would take most of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() != "gpu" and not arguments.rehearse:
        parser.error("JAX sees no GPU. Check that `nvidia-smi` works, and JAX's CUDA plugin.")
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    fitting = max(min(os.cpu_count() or 1, memory / _BYTES_PER_PROCESS), 1)
    num_processes = arguments.processes or int(fitting)
    shrink = _REHEARSAL_SHRINK if arguments.rehearse else 1

    def is_chosen(name: str) -> bool:
        return any(word in name for word in words)

    def table(headings: tuple[str, ...], jobs: dict[str, Job]) -> list[str]:
        print()
        print_header(*headings)
        chosen = {name: partial(job, shrink) for name, job in jobs.items() if is_chosen(name)}
        return take_turns(chosen, num_processes)

    print_setting()
    samplers = ["exponential"] if arguments.rehearse else ["test"]
    failed = []
    if "contract" in parts and not _keeps_contract(num_processes, samplers):
        failed.append("contract")
    if "throughput" in parts:
        failed += table(throughput.HEADINGS, _throughput_jobs())
    if "posteriors" in parts:
        jobs = {name: partial(posteriors.ess_per_second, name) for name in posteriors.NAMES}
        failed += table(posteriors.HEADINGS, jobs)
    if "first_answer" in parts and is_chosen(name := posteriors.NAMES[0]):
        print()
        print_header(*posteriors.FIRST_HEADINGS)
        print_row(*posteriors.first_answer(name))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


def _throughput_jobs() -> dict[str, Job]:
    return {
        "normals": throughput.normals,
        **{
            f"RandomWalk {d} {thin}": partial(throughput.random_walk, d, thin)
            for d, thin in ((2, 20), (32, 20), (2, 1))
        },
        **{name: partial(throughput.motion, name) for name in robots.MOTIONS},
        **{f"tokens {name}": partial(throughput.tokens, name) for name in decoding.JOBS},
        **{f"filter {n}": partial(throughput.particle_filter, n) for n in (10**4, 10**6)},
        **{name: partial(throughput.draw_with_gradient, name) for name in gradients.DRAWS},
    }


def _keeps_contract(num_processes: int, samplers: list[str]) -> bool:
    """With no conftest, the tests use the compiler as users have it, and need only chex."""
    options = ["--noconftest", "-q", "--tb=short", "-W", "error::jaxsample.SamplingWarning"]
    options += ["-m", "", "-k", f"({' or '.join(samplers)}) and not lowers and not as_users"]
    options += ["-n", str(num_processes), "--dist", "loadgroup"]
    command = [sys.executable, "-m", "pytest", *options, "tests/test_contract.py"]
    return subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0


if __name__ == "__main__":
    main()
