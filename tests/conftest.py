import os

import pytest

from tilewright.targets.cuda import driver

# Tests run several processes on few cores, where threads that spin get in each other's way.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep built kernels and probe results out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := driver.refusal()):
        pytest.skip(reason)
