"""These tests need vLLM, so only `make test-vllm` collects them."""

import os
from importlib.util import find_spec

import pytest
import torch

if find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    # Without the first, vLLM opens a socket to an outside address to learn its own.
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    # In this process, so that an engine starts in seconds and a test can read its scheduler.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")


@pytest.fixture(autouse=True)
def _uncompiled():
    """Even an eager engine compiles parts of its sampler, which takes longer than the tests."""
    with torch.compiler.set_stance("force_eager"):
        yield
