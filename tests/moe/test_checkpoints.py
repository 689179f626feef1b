"""No speed flag changes what is stored, and others' grouped layouts load."""

import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.checkpoint import FileSystemReader

from mindspeed_adapter.checkpoints.legacy.experts import ungrouped
from tests.support import moe
from tests.support.ranks import RankFailed
from tests.support.training import TINY, losses, pretrain

MODEL = f"{moe.FLAGS} {TINY} --expert-model-parallel-size 2 --use-distributed-optimizer"
FAST = "--moe-grouped-gemm --gemm-gradient-accumulation-fusion --moe-alltoall-overlap-comm"
LOCAL = moe.EXPERTS // 2


def stored_shapes(folder):
    entries = FileSystemReader(folder / "iter_0000004").read_metadata().state_dict_metadata
    return {key: getattr(entry, "size", None) for key, entry in entries.items()}


def run(data_flags, *flags):
    return losses(pretrain(2, MODEL, "--train-iters 4 --save-interval 2", data_flags, *flags))


def test_a_sharded_checkpoint_resumes_with_the_flags_toggled(data_flags, tmp_path):
    """The default format stores the optimizer's state as flat buffers, so the order counts."""
    whole = run(data_flags, FAST, "--save", tmp_path / "fast")
    resumed = run(
        data_flags, "--ckpt-step 2 --load", tmp_path / "fast", "--save", tmp_path / "slow"
    )
    assert resumed == pytest.approx({step: whole[step] for step in (3, 4)}, abs=2e-5)
    shapes = stored_shapes(tmp_path / "fast")
    assert shapes == stored_shapes(tmp_path / "slow")
    fc1 = shapes["decoder.layers.mlp.experts.experts.linear_fc1.weight"]
    assert fc1 == (moe.LAYERS, moe.EXPERTS, 2 * moe.EXPERT_MLP, moe.HIDDEN)


def as_stacked(model, prefix):
    """As Megatron 0.12's GroupedMLP holds them: see `test_the_stacked_layout`."""
    for index, shape in ((1, (moe.HIDDEN, -1)), (2, (-1, moe.HIDDEN))):
        each = [
            model.pop(f"{prefix}.local_experts.{e}.linear_fc{index}.weight") for e in range(LOCAL)
        ]
        model[f"{prefix}.weight{index}"] = torch.stack([x.t() for x in each]).view(shape)


def as_numbered(model, prefix):
    for key in [key for key in model if key.startswith(prefix) and key.endswith("weight")]:
        model[re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", key)] = model.pop(key)


def test_rank_files_resume_with_the_flags_toggled_and_load_in_both_grouped_layouts(
    data_flags, tmp_path
):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    whole = run(data_flags, "--ckpt-format torch --save", ours)
    resumed = run(data_flags, FAST, "--ckpt-step 2 --load", ours)
    assert resumed == pytest.approx({step: whole[step] for step in (3, 4)}, abs=2e-5)

    shutil.copytree(ours, theirs)
    for path in theirs.glob("iter_0000002/*/model_optim_rng.pt"):
        state = torch.load(path, weights_only=False)
        as_stacked(state["model"], "decoder.layers.0.mlp.experts")
        as_numbered(state["model"], "decoder.layers.1.mlp.experts")
        torch.save(state, path)
    with pytest.raises(RankFailed, match=r"grouped experts.*--no-load-optim"):
        run(data_flags, FAST, "--ckpt-step 2 --load", theirs)
    loaded = run(data_flags, FAST, "--no-load-optim --ckpt-step 2 --load", theirs)
    assert loaded[3] == pytest.approx(whole[3], abs=2e-5)


def test_the_stacked_layout():
    """Each expert computes what Megatron 0.12's GroupedMLP.forward does with these tensors."""
    experts, hidden, width = 3, 4, 5
    weight1, weight2 = (
        torch.randn(hidden, experts * 2 * width),
        torch.randn(experts * width, hidden),
    )
    name = "mlp.experts.local_experts.{}.linear_fc{}.weight".format
    own = {name(e, 1): torch.empty(2 * width, hidden) for e in range(experts)}
    own |= {name(e, 2): torch.empty(hidden, width) for e in range(experts)}
    stored = {"mlp.experts.weight1": weight1, "mlp.experts.weight2": weight2}
    loaded, x = ungrouped(stored, own, None), torch.randn(7, hidden)
    for e in range(experts):
        gate, up = (x @ weight1.view(experts, hidden, -1)[e]).chunk(2, -1)
        wanted = (F.silu(gate) * up) @ weight2.view(experts, -1, hidden)[e]
        gate, up = F.linear(x, loaded[name(e, 1)]).chunk(2, -1)
        torch.testing.assert_close(F.linear(F.silu(gate) * up, loaded[name(e, 2)]), wanted)

    for other in ({}, {key: x for key, x in own.items() if ".2." not in key}):
        assert ungrouped(stored, other, None).keys() == stored.keys()
