"""Runs vLLM with no usage reports, and with ranks that talk over loopback. Only whole engines use a GPU."""

import os
import sys
from pathlib import Path

import pytest
import torch

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
sys.path += [str(Path(__file__).parents[1] / "python"), str(Path(__file__).parents[2])]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _fork_early(request):
    """While torch has no threads."""
    if any("groups" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("groups")


@pytest.fixture(scope="session")
def groups(tmp_path_factory):
    """By their number of ranks."""
    from ranks import process_group

    folder = tmp_path_factory.mktemp("groups")
    with process_group(folder / "one", 1) as one, process_group(folder / "two", 2) as two:
        yield {1: one, 2: two}


@pytest.fixture(params=[1, 2], ids=["one_rank", "two_ranks"])
def ranks(request, groups):
    return groups[request.param]
