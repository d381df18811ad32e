import pytest

from cases import slow_link


@pytest.fixture(autouse=True)
def registered_link():
    slow_link.register()
