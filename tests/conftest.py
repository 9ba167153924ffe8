"""A test that takes `process` runs on every rank of a real group, under gloo and under NCCL.

`@pytest.mark.ranks(1, 2, 3)` chooses the sizes; the default is 2.
"""

import inspect
import os

import hypothesis
import pytest
import torch

from tests.world import World

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("DDPSYNC_EXAMPLES", 150)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

collect_ignore = ["faulty_job.py"]
_worlds = {}


def pytest_generate_tests(metafunc):
    if "process" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("ranks")
        sizes, options = (marker.args, marker.kwargs) if marker else ((2,), {})
        worlds = [
            pytest.param(
                (backend, size),
                id=f"{backend}{size}",
                marks=[] if backend == "gloo" else pytest.mark.needs_cuda,
            )
            for backend in options.get("backends", ("gloo", "nccl"))
            for size in sizes
        ]
        metafunc.parametrize("process", worlds)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.needs_cuda)], scope="session")
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_cuda") and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("DDPSYNC_REQUIRE_CUDA") else pytest.skip)("needs a GPU")


def pytest_pyfunc_call(pyfuncitem):
    if "process" not in pyfuncitem.funcargs:
        return None
    arguments = {
        name: pyfuncitem.funcargs[name]
        for name in inspect.signature(pyfuncitem.function).parameters
    }
    key = arguments.pop("process")
    if key not in _worlds:
        _worlds[key] = World(*key)
    try:
        _worlds[key].run(pyfuncitem.function, arguments)
    except BaseException:
        _worlds.pop(key).close(patience=0)  # its ranks may be out of step
        raise
    return True


def pytest_sessionfinish():
    while _worlds:
        _worlds.popitem()[1].close(patience=10)
