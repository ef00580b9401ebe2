import jax.numpy as jnp
import pytest

import jaxsample as js
from jaxsample._core import cgroups
from jaxsample._core.memory import free_host_memory
from tests.helpers import KEY, standard_normal

MB = 10**6


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes what Linux would show: the process's groups, one mount, and each group's files."""
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)

    def write(membership, root, kind, groups):
        mount = tmp_path / "control groups"
        (tmp_path / "cgroup").write_text(membership)
        escaped = str(mount).replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(
            f"22 1 8:1 / / rw - ext4 sda rw\n30 22 0:26 {root} {escaped} rw shared:4 - {kind}\n"
        )
        for name, files in groups.items():
            (mount / name).mkdir(parents=True, exist_ok=True)
            for file, text in files.items():
                (mount / name / f"memory.{file}").write_text(f"{text}\n")

    return write


def v1(limit, usage, cache=0):
    stat = f"inactive_file 1\ntotal_inactive_file {cache * MB}\ntotal_shmem {9 * MB}"
    return {"limit_in_bytes": limit * MB, "usage_in_bytes": usage * MB, "stat": stat}


def v2(limit, usage, cache=0):
    stat = f"anon 5\nshmem {9 * MB}\nactive_file {cache * MB // 2}\ninactive_file {cache * MB // 2}"
    return {"max": limit * MB if limit else "max", "current": usage * MB, "stat": stat}


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"
STEP = "/slurm/job/step"


@pytest.mark.parametrize(
    ("layout", "free"),
    [
        (("0::/", "/", V2, {".": v2(200, 150, cache=100)}), 150),
        (("0::/", "/", V2, {".": v2(200, 230)}), 0),
        ((f"0::{STEP}", "/", V2, {"slurm/job": v2(200, 120), STEP[1:]: v2(None, 10)}), 80),
        ((f"0::{STEP}", "/", V2, {"slurm/job": v2(200, 120), STEP[1:]: v2(50, 10)}), 40),
        ((f"5:cpu:/\n4:memory:{STEP}\n0::/", "/", V1, {"slurm/job": v1(200, 150, cache=40)}), 90),
        (("4:memory:/docker/a", "/docker/a", V1, {".": v1(200, 30)}), 170),
        (("4:memory:/docker/a/b", "/docker/a", V1, {".": v1(200, 30), "b": v1(90, 20)}), 70),
    ],
    ids=["container", "over", "job", "step", "job in v1", "container in v1", "nested in v1"],
)
def test_the_tightest_limit_holds_and_cached_files_are_free(system, layout, free):
    system(*layout)
    assert free_host_memory() == free * MB


def test_with_no_limit_the_hosts_memory_counts(system):
    assert cgroups.free_under_limits() == []
    system("4:memory:/", "/", V1, {".": v1(9 * 10**12, 30)})
    assert 0 < free_host_memory() < 10**15


def test_a_run_too_large_for_the_container_is_refused(system):
    system("0::/", "/", V2, {".": v2(300, 200)})
    with pytest.raises(ValueError, match="do not fit in memory"):
        js.mcmc.sample(KEY, standard_normal, jnp.zeros(100), num_draws=10_000)
