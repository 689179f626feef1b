"""Every MindSpeed flag has a status, and behaves as its status says."""

import argparse
import json
import subprocess
import sys

import pytest
from megatron.training import arguments

from mindspeed_adapter import cli
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import all_flags
from tests.flags.names import USED

NO_TORCH = """
import sys
from mindspeed_adapter import cli
cli.main(["flags", "--json"])
assert "torch" not in sys.modules
"""
REFUSED = "--lu-lora-lr 1 --lu-lora-lr-ratio 2 --scale-depth 1 --fp4-format e2m1"
SPEC = "--spec mindspeed_llm.tasks.models.spec"
SWAP = "--swap-optimizer --use-distributed-optimizer"
MAMBA = "--mamba-num-groups 1 --hybrid-layer-pattern"
UNIFORM = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


@pytest.fixture(scope="module")
def listed():
    return json.loads(subprocess.check_output([sys.executable, "-c", NO_TORCH]))


def test_the_list_has_one_whole_entry_for_each_flag(listed, capsys):
    names = [entry["flag"] for entry in listed]
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    assert len(set(names)) == len(names) and set(names) <= parser._option_string_actions.keys()
    assert all(entry.keys() == {"flag", "status", "note"} and entry["note"] for entry in listed)
    statuses = {entry["status"] for entry in listed}
    assert statuses == {"implemented", "alias", "no-effect", "refused"}
    assert cli.main(["flags"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(listed) + 2


def test_every_flag_that_mindspeed_llms_scripts_share_is_listed(listed):
    assert sorted(set(USED) - {entry["flag"] for entry in listed}) == []


def test_one_launch_names_every_refused_flag(validated):
    refused = [flag for flag in all_flags() if flag.status == "refused" and flag.parsing]
    line = [word for flag in refused for word in (flag.name, 2)]
    with pytest.raises(AdapterError) as error:
        validated(line, "--use-sharp")
    named = str(error.value).replace(",", " ").split()
    assert len(refused) > 50 and {flag.name for flag in refused} | {"--use-sharp"} <= set(named)
    assert all(flag.note in str(error.value) for flag in refused)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (f"{SPEC}.grok_spec layer_spec", "the adapter has only"),
        ("--tokenizer-type Llama2Tokenizer --tokenizer-model nowhere.model", "nowhere.model"),
        ("--enable-hf2mg-convert", "takes its Hugging Face folder from --load"),
        ("--noop-layers 7", "takes some of the places 0 to 1"),
    ],
)
def test_another_fault_hides_no_refusal(validated, fault, message):
    with pytest.raises(AdapterError) as error:
        validated(REFUSED, fault)
    for text in (
        message,
        "--lu-lora-lr, --lu-lora-lr-ratio are not",
        "--scale-depth",
        "and use --bf16",
    ):
        assert text in str(error.value)


def test_nor_does_a_value_that_does_not_parse(validated, capsys):
    with pytest.raises(SystemExit):
        validated(REFUSED, "--rope-scaling-type other --loss-type policy_loss")
    message = capsys.readouterr().err
    assert "other" in message and "--loss-type" not in message
    assert all(word in message for word in REFUSED.split() if word.startswith("--"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--use-glm-rope --partial-rotary-factor 0.5", "--rotary-interleaved --rotary-percent 0.5"),
        ("--add-rmsnorm-offset --partial-rotary-factor 0", "--apply-layernorm-1p"),
        ("--enable-overlap-ag-with-matmul", "--use-ascend-coc"),
        ("--enable-overlap-matmul-with-rs", "--use-ascend-coc"),
        ("--enable-backward-overlap-ag-with-matmul", "--use-ascend-coc"),
        ("--cp-attention-mask-type general", "--attention-mask-type general"),
        ("--loss-compute-mode chunk", "--loss-chunk-size 1024"),
        ("--loss-compute-mode default --loss-chunk-size 8", ""),
        (f"{SPEC}.qwen3_spec layer_spec", "--spec mindspeed_adapter.specs.llama_spec layer_spec"),
    ],
)
def test_an_alias_gives_the_same_arguments(validated, theirs, ours):
    found, wanted = vars(validated(theirs)), vars(validated(ours))
    assert {dest for dest in wanted if found[dest] != wanted[dest]} <= {
        "loss_compute_mode",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fix-sub-seq-length 4", "needs --reset-attention-mask"),
        ("--fix-sub-seq-length 4 --reset-attention-mask --no-use-flash-attn", "flash attention"),
        ("--fix-sub-seq-length 17 --reset-attention-mask", "is above --seq-length 16"),
        ("--tp-x 2", "need --tp-2d"),
        ("--tp-2d --tp-x 2", "their product must be the TP size"),
        ("--overlap-cpu-optimizer-d2h-h2d --no-pin-cpu-grads", "h2d, --no-pin-cpu-grads would"),
        (f"{SWAP} --optimizer-offload-fraction 0.5", "Add --optimizer-cpu-offload"),
        ("--swap-optimizer-times 4", "Add --swap-optimizer"),
        ("--exp-avg-dtype bf16", "must be fp32 without --use-precision-aware-optimizer"),
        (f"{SWAP} --o2-optimizer --exp-avg-dtype fp8", "--exp-avg-dtype fp8 needs"),
        ("--swap-modules input_norm", "Add --swap-attention"),
        (f"{MAMBA} M- --swap-attention", "the stack has no attention"),
        (f"{MAMBA} M* --swap-attention --recompute-num-layers 1", "cannot choose the MLPs"),
        ("--moe-alltoall-overlap-stages 2", "Add --moe-alltoall-overlap-comm"),
        ("--profile --skip-train", "--skip-train has none"),
    ],
)
def test_a_flag_that_could_not_work_is_an_error(validated, flags, message):
    with pytest.raises(AdapterError, match=message):
        validated(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--swap-attention {UNIFORM}", "nothing to swap"),
        ("--use-distributed-optimizer --bf16 --o2-optimizer --reuse-fp32-param", "has no effect"),
        ("--profile-level level1", "nothing is traced, despite --profile-level"),
    ],
)
def test_an_idle_flag_that_scripts_pass_is_announced(validated, capsys, flags, message):
    validated(flags)
    assert message in capsys.readouterr().out


def test_a_sparse_mode_that_is_another_mask_is_not_accepted(validated, capsys):
    validated("--sparse-mode 4")
    with pytest.raises(SystemExit):
        validated("--sparse-mode 5")
    assert "--sparse-mode: invalid choice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "modules"),
    [
        ("", "self_attention"),
        ("--swap-attention", "input_norm,self_attention,post_attention_norm"),
        ("--swap-attention --swap-modules input_norm", "input_norm,self_attention"),
        ("--swap-modules input_norm", "input_norm,self_attention"),
    ],
)
def test_swapping_mlas_output_adds_to_the_modules(validated, flags, modules):
    args = validated("--mla-swap-core-attn-out", flags)
    assert (args.swap_attention, args.swap_modules) == (True, modules)
