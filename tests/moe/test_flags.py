"""The experts' flags are mapped, announced or refused."""

import sys

import pytest

from mindspeed_adapter.errors import AdapterError
from tests.support import moe
from tests.support.ranks import run_ranks
from tests.support.training import TINY, words

EP2 = "--expert-model-parallel-size 2"
OVERLAP = "--moe-alltoall-overlap-comm --moe-grouped-gemm"
ALLGATHER = "--moe-token-dispatcher-type allgather"
REFUSED = {
    "--gemm-gradient-accumulation-fusion": "fusion needs --moe-grouped-gemm",
    "--moe-alltoall-overlap-comm": "comm needs --moe-grouped-gemm",
    f"{OVERLAP} {ALLGATHER}": "needs --moe-token-dispatcher-type alltoall",
    "--moe-alltoall-overlap-stages 0": "must be at least 1",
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
    f"{EP2} {OVERLAP} --moe-token-dispatcher-type flex": ("alltoall", False, "DeepEP cannot run"),
    f"{ALLGATHER} --moe-enable-deepep": ("alltoall", False, "DeepEP cannot run"),
    "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend ncclep": (
        "alltoall",
        False,
        "DeepEP cannot run",
    ),
}


def configure(flags):
    from megatron.training.argument_utils import core_transformer_config_from_args
    from megatron.training.arguments import parse_args, validate_args

    sys.argv = ["test", *words(TINY, moe.FLAGS, flags)]
    args = parse_args()
    args.world_size = 2
    return core_transformer_config_from_args(validate_args(args))


def try_every_set():
    import contextlib
    import io

    from mindspeed_adapter.patches import dispatch

    for flags, message in REFUSED.items():
        with pytest.raises(AdapterError, match=message):
            configure(flags)
    for flags, (dispatcher, is_fused, notice) in ACCEPTED.items():
        dispatch._notice.cache_clear()
        with contextlib.redirect_stdout(io.StringIO()) as out:
            config = configure(flags)
        found = (config.moe_token_dispatcher_type, config.moe_permute_fusion)
        assert found == (dispatcher, is_fused), flags
        said = [line for line in out.getvalue().splitlines() if "mindspeed_adapter:" in line]
        assert [notice in line for line in said] == [True] * bool(notice), (flags, said)


def test_flags():
    run_ranks(1, try_every_set)
