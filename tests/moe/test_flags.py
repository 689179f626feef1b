"""The experts' flags are mapped, announced or refused."""

import sys

import pytest

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import features
from mindspeed_adapter.patches.order import turn
from tests.support import moe
from tests.support.layouts import SP2
from tests.support.ranks import run_ranks
from tests.support.training import TINY, words

EP2 = "--expert-model-parallel-size 2"
EXTEND = f"{SP2} --moe-tp-extend-ep"
OVERLAP = "--moe-alltoall-overlap-comm --moe-grouped-gemm"
ALLGATHER = "--moe-token-dispatcher-type allgather"
REFUSED = {
    "--moe-alltoall-overlap-comm": "comm needs --moe-grouped-gemm",
    f"{OVERLAP} {ALLGATHER}": "needs --moe-token-dispatcher-type alltoall",
    "--moe-alltoall-overlap-stages 0": "must be at least 1",
    "--moe-fb-overlap": "--moe-fb-overlap needs --moe-grouped-gemm",
    f"{EXTEND} --expert-tensor-parallel-size 2": "keeps each expert whole",
    f"{EXTEND} {EP2} --num-experts 6": "4 does not divide --num-experts 6",
    "--shared-expert-gate": "Add --n-shared-experts",
    "--mla-mm-split": "Add --multi-latent-attention",
    "--recompute-mla-up-proj": "Add --multi-latent-attention",
    "--mtp-mem-efficient-logits --no-use-fused-cross-entropy": "is the fused loss",
    "--coc-parallel-num 2": "Add --use-ascend-coc",
    "--use-ascend-coc --coc-parallel-num 0": "must be at least 1",
}
MEANS = {
    f"{EXTEND} {EP2}": {"expert_model_parallel_size": 4, "expert_tensor_parallel_size": 1},
    f"{EP2} --moe-fb-overlap --moe-grouped-gemm": {"moe_alltoall_overlap_comm": True},
    "--moe-token-dispatcher-type alltoall_seq": {"moe_token_dispatcher_type": "alltoall"},
    "--router-gating-in-fp32": {"moe_router_dtype": "fp32"},
    "--moe-intermediate-size 6 --n-shared-experts 2 --shared-expert-gate": {
        "moe_ffn_hidden_size": 6,
        "moe_shared_expert_intermediate_size": 12,
        "moe_shared_expert_gate": True,
    },
    f"{SP2} --use-ascend-mc2": {"use_ascend_mc2": True},
    f"{SP2} --mla-up-proj-tp-overlap": {"use_ascend_coc": True},
    f"{SP2} --use-ascend-coc --coc-mode 0 --coc-parallel-num 2": {"use_ascend_coc": False},
    "": {"moe_router_dtype": None, "moe_shared_expert_gate": False, "use_ascend_coc": False},
}
PADDED = "--moe-expert-capacity-factor 1 --moe-pad-expert-input-to-capacity"
# The dispatcher, whether the permutation is fused, and the notice.
ACCEPTED = {
    "--use-fused-moe-token-permute-and-unpermute": ("alltoall", True, None),
    f"{EP2} {OVERLAP} --moe-permutation-async-comm": ("alltoall", False, None),
    f"{ALLGATHER} --moe-permute-fusion": ("allgather", True, None),
    f"{EP2} {ALLGATHER} --moe-permute-fusion": ("allgather", False, "runs --moe-token-dispatcher"),
    f"{PADDED} --moe-permute-fusion": ("alltoall", False, "runs --moe-pad-expert-input"),
    OVERLAP: ("alltoall", False, "nothing to hide"),
    "--use-ascend-coc": ("alltoall", False, "nothing to hide"),
    f"{EP2} {OVERLAP} --moe-token-dispatcher-type flex": ("alltoall", False, "DeepEP cannot run"),
    f"{ALLGATHER} --moe-enable-deepep": ("alltoall", False, "DeepEP cannot run"),
    "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend ncclep": (
        "alltoall",
        False,
        "DeepEP cannot run",
    ),
}


def configure(flags, twice=False):
    from megatron.training.argument_utils import core_transformer_config_from_args
    from megatron.training.arguments import parse_args, validate_args

    sys.argv = ["test", *words(TINY, moe.FLAGS, flags)]
    args = parse_args()
    args.world_size = 4
    args.micro_batch_size = 1
    translators = sorted((x for each in features() for x in each.translators), key=turn)
    for translate in translators if twice else ():
        translate(args)
    return core_transformer_config_from_args(validate_args(args))


def try_every_set():
    import contextlib
    import io

    from mindspeed_adapter.messages import log_once

    for flags, message in REFUSED.items():
        with pytest.raises(AdapterError, match=message):
            configure(flags)
    for flags, fields in MEANS.items():
        for twice in (False, True):
            config = configure(flags, twice)
            assert {name: getattr(config, name) for name in fields} == fields, flags
    for flags, (dispatcher, is_fused, notice) in ACCEPTED.items():
        log_once.cache_clear()
        with contextlib.redirect_stdout(io.StringIO()) as out:
            config = configure(flags)
        found = (config.moe_token_dispatcher_type, config.moe_permute_fusion)
        assert found == (dispatcher, is_fused), flags
        said = [line for line in out.getvalue().splitlines() if "mindspeed_adapter:" in line]
        assert [notice in line for line in said] == [True] * bool(notice), (flags, said)


def test_flags():
    run_ranks(1, try_every_set)
