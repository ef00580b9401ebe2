"""Jobs that compile side by side, each in its own process, and are then timed one at a time."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from benchmarks.harness import print_row

# It compiles, yields None to wait for its turn, and then yields the rows that it measures.
Job = Callable[[], Iterator[Sequence[str] | None]]

_MOST_COMPILE_SECONDS, _MOST_TURN_SECONDS = 180, 90


def take_turns(jobs: dict[str, Job], at_once: int) -> list[str]:
    """Print the jobs' rows in order, and return the names of those that failed."""
    context, names, failed = multiprocessing.get_context("spawn"), list(jobs), []
    for first in range(0, len(names), at_once):
        workers = []
        for name in names[first : first + at_once]:
            near, far = context.Pipe()
            process = context.Process(target=_work, args=(jobs[name], far), daemon=True)
            process.start()
            far.close()
            workers.append((name, process, near))
        deadline = time.monotonic() + _MOST_COMPILE_SECONDS
        for _, process, near in workers:
            # A worker that has died counts as ready, and fails at its turn.
            if not near.poll(max(deadline - time.monotonic(), 0)):
                process.kill()
        for name, process, near in workers:
            with contextlib.suppress(ConnectionError):
                near.send(None)
            process.join(_MOST_TURN_SECONDS)
            process.kill()
            process.join()
            if process.exitcode:
                print_row(name, "failed, or ran out of time")
                failed.append(name)
    return failed


def _work(job: Job, parent: Connection) -> None:
    rows = job()
    next(rows)
    parent.send(True)
    parent.recv()
    for row in rows:
        print_row(*row)
