import os

import pytest

# The test processes share the cores between them, and tiny models gain nothing from a second thread.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setenv("RASTEER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
