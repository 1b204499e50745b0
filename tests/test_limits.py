"""Jobs that ask for too much, or for two things at once, and the machine's limits."""

import sys
import threading
from pathlib import Path

import jax
import pytest
from support import KEY, XOR, output_of, python

import ncjax as nc

NET, RULE = nc.Network((2, 2, 1)), nc.momentum(0.1)

ABSURD = """
import resource, jax, numpy as np, psutil, ncjax as nc
from support import KEY, XOR, problem
net, rule = nc.Network((2, 2, 1)), nc.momentum(0.1)
jax.random.split(KEY)  # JAX starts its threads.
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**28,) * 2)
for call in (
    lambda: nc.grid(a=np.arange(1000), b=np.arange(1000), c=np.arange(1000)),
    lambda: nc.grid(a=range(10**8), b=range(2)),
    lambda: nc.sweep(KEY, net, rule, {"seed": range(10**30)}, XOR, epochs=1),
    lambda: nc.sweep(KEY, net, rule, {"seed": range(10**6)}, problem(500, 2, 1), epochs=1, folds=500),
    lambda: nc.sweep(KEY, net, rule, {"hidden": [2, 10**7]}, XOR, epochs=1),
    lambda: nc.train(KEY, nc.Network((4, 10**6, 1)), rule, problem(5000, 4, 1), epochs=1),
    lambda: nc.train(KEY, nc.Network((2, 10**5, 10**5, 1)), rule, XOR, epochs=1),
    lambda: nc.train(KEY, net, nc.anneal(moves=10**9), XOR, epochs=1),
):
    try:
        call()
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap on memory.")
def test_absurd_sizes_are_refused_with_the_limit_before_they_take_memory():
    refusals = output_of(python("-c", ABSURD)).splitlines()
    assert ["100,000,000" in line for line in refusals] == [True] * 8


@pytest.mark.parametrize("name", ["memory.max", "memory.limit_in_bytes"])
def test_a_containers_memory_limit_is_respected(monkeypatch, name):
    read = Path.read_text
    monkeypatch.setattr(
        Path, "read_text", lambda p, *a, **k: "1000000\n" if p.name == name else read(p, *a, **k)
    )
    with pytest.raises(ValueError, match="The results would take"):
        nc.train(KEY, NET, RULE, XOR, epochs=10**6)


def test_a_containers_cpu_quota_limits_the_threads(monkeypatch):
    def record(check):
        jax.debug.callback(lambda _: threads.update(t for t in threading.enumerate() if "ncjax" in t.name), 0)

    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the least of this, the quota and the cores.
    threads, before = set(), set(threading.enumerate())
    nc.sweep(KEY, NET, RULE, {"seed": range(4)}, XOR, epochs=2, record=record)
    assert len(threads - before) == 1


@pytest.mark.parametrize("params_in_settings", [False, True])
@pytest.mark.parametrize("scale_in_settings", [False, True])
def test_init_scale_beside_params_is_refused(params_in_settings, scale_in_settings):
    settings, options, params = {"seed": [0]}, {}, nc.init(KEY, NET)
    for name, value, in_settings in (
        ("params", params, params_in_settings),
        ("init_scale", 2.0, scale_in_settings),
    ):
        (settings if in_settings else options)[name] = [value] if in_settings else value
    with pytest.raises(ValueError, match=r"init_scale.*params"):
        nc.sweep(KEY, NET, RULE, settings, XOR, epochs=1, **options)
    with pytest.raises(ValueError, match=r"init_scale.*params"):
        nc.train(KEY, NET, RULE, XOR, epochs=1, params=params, init_scale=2.0)
