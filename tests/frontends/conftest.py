import pytest

from tilewright.problems.drivers import DRIVERS


@pytest.fixture
def own_drivers():
    """Forget the operators that a test declares."""
    before = dict(DRIVERS)
    yield
    DRIVERS.clear()
    DRIVERS.update(before)
