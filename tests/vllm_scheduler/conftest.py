import logging
from functools import partial

import pytest
from driver import Vllm, write_checkpoint
from vllm import envs


@pytest.fixture(scope="session", autouse=True)
def _remembered_hashes(tmp_path_factory):
    """Keeps the hashes of the tests' checkpoints out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", envs.VLLM_CACHE_ROOT)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def vllm(coordinator, stack, checkpoint):
    """Starts an engine that joins the test's coordinator."""
    return partial(Vllm, stack, checkpoint)


@pytest.fixture
def vllm_log(caplog, stack):
    """What the connector logs, which goes to vLLM's handlers."""
    caplog.set_level(logging.INFO, "vllm")
    logging.getLogger("vllm").addHandler(caplog.handler)
    stack.callback(logging.getLogger("vllm").removeHandler, caplog.handler)
    return caplog
