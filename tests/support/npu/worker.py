"""Run functions in one long-lived process, keeping torch_npu out of the caller's."""

import inspect
import multiprocessing
import pickle
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import spawn
from unittest import mock

import pytest


class Worker(ProcessPoolExecutor):
    """`worker(function, *args)` calls a module-level function in a process set up by `load`."""

    def __init__(self, load: Callable[[], object]):
        super().__init__(1, multiprocessing.get_context("spawn"))
        # The adapter follows its workers, and would choose a platform before torch_npu is there.
        unpatched = inspect.unwrap(spawn.get_preparation_data)
        with mock.patch.object(spawn, "get_preparation_data", unpatched):
            # Not an initializer, whose failure would reach the caller without its message.
            self.submit(_discard_result, load).result()

    def __call__(self, function, /, *args, **kwargs):
        # Plain pickle: torch_npu replaces multiprocessing's tensor reducers with its own, and
        # reading those back would import it here.
        call = pickle.dumps((function, args, kwargs))
        return pickle.loads(self.submit(_call, call).result())


def _discard_result(load):
    load()


def _call(call: bytes) -> bytes:
    function, args, kwargs = pickle.loads(call)
    try:
        return pickle.dumps(function(*args, **kwargs))
    except (Exception, pytest.fail.Exception) as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            # pytest's failures and fake tensors' errors would be replaced by a pickling error.
            raise AssertionError(repr(error)) from error
        raise
