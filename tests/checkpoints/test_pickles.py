import argparse
import os
import signal

import numpy
import pytest
import torch

from mindspeed_adapter.checkpoints.pickles import Unread, load_rank_file
from mindspeed_adapter.errors import AdapterError


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4])
def test_data_is_read_and_nothing_else_is_called(tmp_path, protocol):
    args = argparse.Namespace(dtype=torch.bfloat16, signal=signal.SIGTERM, layers={1, 2})
    array, weight = numpy.arange(3, dtype=numpy.uint32), torch.randn(3).bfloat16()
    state = {"args": args, "array": array, "weight": weight, "x": MakesAFolder(tmp_path / "made")}
    torch.save(state, tmp_path / "file.pt", pickle_protocol=protocol)
    found = load_rank_file(tmp_path / "file.pt")
    assert found["args"] == args
    assert found["array"].tolist() == [0, 1, 2]
    assert torch.equal(found["weight"], weight)
    assert isinstance(found["x"], Unread)
    assert not (tmp_path / "made").exists()


def test_bad_files_are_refused_by_name(tmp_path):
    path = tmp_path / "file.pt"
    with pytest.raises(AdapterError, match=r"file\.pt is missing"):
        load_rank_file(path)
    torch.save([1], path)
    with pytest.raises(AdapterError, match=r"file\.pt is not a file of a Megatron"):
        load_rank_file(path)
    torch.save({"weight": torch.ones(1000)}, path)
    whole = path.read_bytes()
    path.write_bytes(bytes(200) + whole[200:])
    with pytest.raises(AdapterError, match=r"file\.pt cannot be read"):
        load_rank_file(path)
    for size in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(AdapterError, match=r"file\.pt is truncated"):
            load_rank_file(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_program_is_not_opened(tmp_path):
    torch.jit.script(torch.nn.Identity()).save(tmp_path / "file.pt")
    with pytest.raises(AdapterError, match="TorchScript"):
        load_rank_file(tmp_path / "file.pt")
