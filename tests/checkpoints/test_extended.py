"""Under `--moe-tp-extend-ep`, a checkpoint gives the right experts or an error."""

import sys
from argparse import Namespace
from pathlib import Path

import pytest

from mindspeed_adapter.checkpoints.legacy import extended
from mindspeed_adapter.errors import AdapterError
from tests.checkpoints.mindspeed_experts import write
from tests.hf.models import command
from tests.hf.moe_models import config_only, trained
from tests.support import moe
from tests.support.layouts import EP2, SP2
from tests.support.parity import assert_parity
from tests.support.ranks import run_ranks
from tests.support.training import TINY, losses, pretrain, words

FLAG = "--moe-tp-extend-ep"
RESTORE = "--use-checkpoint-args --use-mp-args-from-checkpoint-args"


def test_the_deepseek_converters_files_train_as_transformers(tmp_path):
    source, expected = trained("kimi")
    options = {"tp": 2, "ep": 2, "etp": 2, "extended": True, "mm_split": True, "says": None}
    folder = write(tmp_path / "ckpt", expected.initial, **options)
    start = ("--load", folder, "--finetune --hf-model", config_only(source, tmp_path / "config"))
    assert_parity(expected, 4, SP2, EP2, FLAG, "--moe-grouped-gemm --mla-mm-split", *start)


@pytest.mark.parametrize(
    ("saved", "is_read_so", "is_stated", "message"),
    [
        ({"moe_tp_extend_ep": True}, True, True, None),
        ({"moe_tp_extend_ep": True}, False, True, "made with --moe-tp-extend-ep. Pass that"),
        ({"moe_tp_extend_ep": False}, True, True, "made without --moe-tp-extend-ep. Remove"),
        ({"moe_tp_extend_ep": True, "moe_token_dispatcher_type": "alltoall"}, True, True, "unkno"),
        ({}, False, False, None),
        (None, False, False, "does not say how its experts lie"),
        (None, False, True, None),
    ],
)
def test_stacks_load_only_as_they_were_made(monkeypatch, saved, is_read_so, is_stated, message):
    monkeypatch.setattr(extended, "FOLDERS", {Path("ckpt/release")} if is_read_so else set())
    args = Namespace(tensor_model_parallel_size=2, states_expert_layout=is_stated)
    args.expert_tensor_parallel_size = 1 if is_read_so else 2
    given = ("ckpt/release/mp_rank_00/x.pt", None if saved is None else Namespace(**saved), args)
    if message is None:
        return extended.check_stacks(*given)
    with pytest.raises(AdapterError, match=message):
        extended.check_stacks(*given)


def test_a_launch_without_the_flag_is_refused(tmp_path):
    source, expected = trained("kimi")
    folder = write(tmp_path / "ckpt", expected.initial, tp=2, etp=2, extended=True, says=None)
    with pytest.raises(AssertionError, match="does not say how its experts lie"):
        assert_parity(expected, 2, SP2, "--load", folder, "--finetune --hf-model", source)


@pytest.mark.parametrize("says", [None, {"moe_tp_extend_ep": True}])
def test_an_export_is_refused(tmp_path, capsys, says):
    source, expected = trained("kimi")
    folder = write(tmp_path / "ckpt", expected.initial, tp=2, etp=2, extended=True, says=says)
    assert command("export-hf", folder, tmp_path / "out", "--hf-model", source) != 0
    assert f"made with {FLAG}, or does not say" in capsys.readouterr().err


def restored_layouts(launches):
    from megatron.training.arguments import parse_args, validate_args
    from megatron.training.checkpointing import load_args_from_checkpoint

    found = []
    for flags in launches:
        sys.argv = ["test", *words(TINY, moe.FLAGS, "--sequence-parallel", flags)]
        args = parse_args()
        args.world_size = 4
        load_args_from_checkpoint(args)
        validate_args(args)
        found.append((args.expert_model_parallel_size, args.expert_tensor_parallel_size))
    return found


def test_resuming_multiplies_once(tmp_path, data_flags):
    ours = tmp_path / "ours"
    flags = words(TINY, moe.FLAGS, data_flags, SP2, FLAG, "--ckpt-format torch")
    whole = losses(pretrain(2, flags, "--save", ours, "--save-interval 2"))
    assert losses(pretrain(2, flags, RESTORE, "--ckpt-step 2 --load", ours)) == {3: whole[3]}

    theirs = write(tmp_path / "theirs", trained("qwen3")[1].initial, 2, ep=2, etp=2, extended=True)
    launches = [
        (RESTORE, "--load", ours),
        ("--use-checkpoint-args", SP2, FLAG, "--load", ours),
        (RESTORE, "--load", theirs),
        (RESTORE, FLAG, "--load", theirs),
    ]
    found = run_ranks(1, restored_layouts, [words(*each) for each in launches]).results[0]
    assert found == [(2, 1), (2, 1), (4, 1), (4, 1)]
