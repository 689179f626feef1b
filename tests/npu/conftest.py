"""Processes that hold torch_npu, which must never be imported into pytest's own.

Call a fixture with a module-level function, `npu_lane(function, *args)`, or mark a test
`runs_in("npu_lane")` to run its whole body there; its arguments must then be picklable.
"""

import inspect

import pytest

from tests.support.npu import Worker, enter_lane, load_pretend_device, select_npu_platform


@pytest.fixture(scope="session")
def npu_lane():
    with Worker(enter_lane) as worker:
        yield worker


@pytest.fixture(scope="session")
def pretend_npu():
    with Worker(load_pretend_device) as worker:
        yield worker


@pytest.fixture(scope="session")
def npu_platform():
    with Worker(select_npu_platform) as worker:
        yield worker


def pytest_configure(config):
    config.addinivalue_line("markers", "runs_in(fixture): run the test in that fixture's process")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("runs_in")
    if marker is None:
        return None
    worker = pyfuncitem._request.getfixturevalue(*marker.args)
    names = inspect.signature(pyfuncitem.obj).parameters
    worker(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names})
    return True
