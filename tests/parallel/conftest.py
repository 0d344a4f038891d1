import pytest

from tests.parallel.processes import launcher


@pytest.fixture
def launch():
    with launcher() as launch:
        yield launch
