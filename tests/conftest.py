import inspect
import json
import os
import sys
from pathlib import Path

from ci.wheels import unpacked

# Before torch loads. The suite runs over loopback, and unless told otherwise on the CPU.
os.environ["MINDSPEED_ADAPTER_PLATFORM"] = os.environ.get("TEST_PLATFORM", "cpu")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Ranks are forked after torch is asked.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["RAY_ADDRESS"] = "local"  # Never a cluster that runs here for another purpose.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
if "MEGATRON" in os.environ:  # A release, in place of the installed one.
    sys.path.insert(0, str(unpacked(os.environ["MEGATRON"])))
    os.environ["PYTHONPATH"] += os.pathsep + sys.path[0]

import pytest
from coverage import Coverage
from hypothesis import settings

from mindspeed_adapter import cli
from tests.support.npu import run_on_npu
from tests.support.tokenizers import sample_text, train_sentencepiece

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test with the `npu` mark runs in a process of its own, so its arguments must pickle."""
    marker = pyfuncitem.get_closest_marker("npu")
    if marker is None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    run_on_npu(1, pyfuncitem.obj, **marker.kwargs, **{x: pyfuncitem.funcargs[x] for x in names})
    return True


def pytest_sessionfinish():
    """xdist kills a worker that is slow to exit, which may be before coverage has saved."""
    if coverage := Coverage.current():
        coverage.save()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder with `tokenizer.model`, `text.jsonl`, and the prepared `text_text_document`."""
    folder = tmp_path_factory.mktemp("corpus")
    train_sentencepiece(folder).rename(folder / "tokenizer.model")
    lines = [json.dumps({"text": text}) for text in sample_text()]
    (folder / "text.jsonl").write_text("\n".join(lines))
    flags = ["--input", folder / "text.jsonl", "--output-prefix", folder / "text", "--append-eod"]
    flags += [
        "--tokenizer-type",
        "Llama2Tokenizer",
        "--tokenizer-model",
        folder / "tokenizer.model",
    ]
    assert cli.main(["preprocess", *map(str, flags)]) == 0
    return folder


@pytest.fixture(scope="session")
def data_flags(corpus):
    """Flags that train on `corpus`."""
    tokenizer = [
        "--tokenizer-type",
        "Llama2Tokenizer",
        "--tokenizer-model",
        corpus / "tokenizer.model",
    ]
    return [*tokenizer, "--data-path", corpus / "text_text_document", "--split", "90,10,0"]
