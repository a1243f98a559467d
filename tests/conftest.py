import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setenv("RASTEER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
