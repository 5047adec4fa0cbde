"""A test marked `ranks(n)` runs on n real processes, which later tests reuse."""

import inspect

import pytest
from rank_pool import Pools


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(n): run the test on each of n ranks")
    config.addinivalue_line("markers", "xdist_group(name): one worker runs all of these")


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    pools = Pools(tmp_path_factory)
    yield pools
    pools.close()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group("distributed"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    test, given = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: given[name] for name in inspect.signature(test).parameters}
    given["pools"].run(marker.args[0], test, **arguments)
    return True


@pytest.fixture(autouse=True)
def _has_pools(pools):
    """Puts `pools` among every test's arguments."""
