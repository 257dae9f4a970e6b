import os

import pytest

from samesay import memory, quotas
from samesay.kernels.cpu import library

NEW, OLD = "0::/jobs/one\n", "4:memory:/jobs/one\n3:cpuset:/other\n2:cpu,cpuacct:/jobs/one\n0::/\n"


@pytest.fixture
def system(tmp_path, monkeypatch):
    def make(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(quotas, "_ROOT", tmp_path)
    return make


def old_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        (None, {}, 8),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"cpu.max": ""}, 8),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "5000000 100000\n"}, 8),
        (NEW, {"jobs/one/cpu.max": "50000 100000\n"}, 1),
        (NEW, {"jobs/one/cpu.max": "400000 100000\n", "jobs/cpu.max": "200000 100000\n"}, 2),
        (NEW, {"jobs/two/cpu.max": "50000 100000\n"}, 8),
        (OLD, old_quota("cpu/jobs/one", 400000) | old_quota("cpu", -1) | old_quota("cpu/other", 100000), 4),
        (OLD, old_quota("cpu", 200000), 2),
    ],
)
def test_threads_follow_affinity_and_quota(system, monkeypatch, membership, files, threads):
    monkeypatch.delenv("SAMESAY_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    system(membership, files)
    assert library.default_threads() == threads


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/\n", {"memory.max": "1000\n", "memory.stat": "anon 300\nfile 500\nshmem 100\n"}, 600),
        (NEW, {"jobs/memory.max": "1000\n", "jobs/memory.stat": "anon 1200\n"}, 0),
        (OLD, {"memory/jobs/memory.limit_in_bytes": "1000\n", "memory/jobs/memory.stat": "total_rss 100\n"}, 900),
    ],
)
def test_free_memory_is_within_the_limit(system, membership, files, free):
    system(membership, files)
    assert memory.free_on_host() == free


def test_with_no_limit_the_hosts_memory_is_free(system):
    system(NEW, {"memory.max": "max\n", "memory.stat": "anon 300\n"})
    assert memory.free_on_host() > 10**6
