"""Fixtures that every test module shares."""

import functools

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

# Seeded and quick. Examples share one test's fixtures, which hold no state.
settings.register_profile(
    "narrows",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("narrows")


def _seed_range(text):
    return range(*map(int, text.split(":")))


def pytest_addoption(parser):
    parser.addoption("--seeds", type=_seed_range, default="0:6", help="FIRST:END, the seeds of the random calls")
    parser.addoption("--calls", type=int, default=400, help="how often each operator is called in search of a leak")
    parser.addoption("--only-safety", action="store_true", help="do not check the results of the random calls")


_GPUS = ["cuda"] if torch.cuda.is_available() else []


@pytest.fixture(params=["cpu", *_GPUS])
def device(request):
    """Each device of this machine, so that `-k cuda` picks the GPU cases."""
    return request.param


@pytest.fixture(params=_GPUS)
def gpu(request):
    """As `device`, for a test that is skipped without a GPU."""
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def run(capsys):
    """Runs a command, and returns the exit status, standard output and standard error."""

    from narrows.cli import main

    def call(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def fused_anywhere(monkeypatch):
    """Models take the fused operators on every device and in every type, and not only where those are fast."""
    monkeypatch.setattr("narrows._hf._fused_group.has_fused_kernels", lambda _x: True)


@pytest.fixture
def unfused(monkeypatch):
    """Calls a function while models take none of the fused operators."""

    def call(function, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr("narrows._hf._fused_group.has_fused_kernels", lambda _x: False)
            return function(*args, **kwargs)

    return call


@pytest.fixture
def graphs(monkeypatch):
    """What a decoder has torch.compile trace. No code is generated."""
    from narrows._hf.generation._compile import compiled

    found = []

    def backend(graph, _inputs):
        found.append(graph)
        return graph

    torch.compiler.reset()
    compiled.cache_clear()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    yield found
    compiled.cache_clear()
