"""Jobs that compile side by side, each in its own process, and are then timed one at a time."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from benchmarks.harness import print_row

# It compiles, yields None to wait for its turn, and then yields the rows that it measures.
Job = Callable[[], Iterator[Sequence[str] | None]]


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
        are_ready = [_is_ready(near) for _, _, near in workers]
        for (name, process, near), is_ready in zip(workers, are_ready, strict=True):
            if is_ready:
                near.send(None)
            process.join()
            if process.exitcode:
                print_row(name, "failed")
                failed.append(name)
    return failed


def _is_ready(worker: Connection) -> bool:
    try:
        return worker.recv()
    except EOFError:
        return False


def _work(job: Job, parent: Connection) -> None:
    rows = job()
    next(rows)
    parent.send(True)
    parent.recv()
    for row in rows:
        print_row(*row)
