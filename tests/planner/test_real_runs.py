"""A plan's memory and traffic, against the tensors and collectives of a real launch on gloo."""

import pytest

from tests.planner.runs import measure, plans
from tests.support.training import LLAMA

RUN = """
    --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 256 --seq-length 192
    --max-position-embeddings 192 --micro-batch-size 1 --train-iters 2 --lr 1e-3 --eval-iters 0
    --num-workers 0 --no-one-logger
"""
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
PP, CP = "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
SHARDED = "--bf16 --use-distributed-optimizer"
OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
MLA = """
    --multi-latent-attention --qk-layernorm --q-lora-rank 32 --kv-lora-rank 32 --qk-head-dim 16
    --qk-pos-emb-head-dim 8 --v-head-dim 16
"""
MOE = """
    --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 64 --n-shared-experts 1
    --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --fix-router
"""
MAMBA = """
    --spec mindspeed_adapter.specs.mamba_spec layer_spec --mamba-num-groups 1 --mamba-head-dim 16
    --mamba-state-dim 16 --mamba-chunk-size 32 --position-embedding-type none
"""
LORA = "--lora-target-modules linear_qkv linear_fc1 linear_fc2 --lora-r 8 --load base"
RECOMPUTE = "--recompute-granularity full --recompute-num-layers"


def case(name, ranks, flags, slow=False):
    return pytest.param(ranks, flags, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        case(
            "virtual-pipeline-tied-lean",
            2,
            f"""--num-layers 4 --global-batch-size 4 {PP} --num-layers-per-virtual-pipeline-stage 1
            --bf16 --swiglu --recompute-activation-function --recompute-norm""",
        ),
        case(
            "dualpipev",
            2,
            f"{LLAMA} --num-layers 4 --global-batch-size 6 {PP} --schedules-method dualpipev",
        ),
        case(
            "deepseek",
            2,
            f"""{LLAMA} --num-layers 2 --global-batch-size 2 {MLA} {MOE} {SHARDED} {OVERLAP}
            --moe-grouped-gemm --moe-alltoall-overlap-comm""",
        ),
        case(
            "mamba-context-reuse",
            2,
            f"""{LLAMA} --num-layers 3 --global-batch-size 1 {MAMBA} {CP} {SHARDED}
            --reuse-fp32-param {RECOMPUTE} 1 --recompute-method block""",
        ),
        case("lora-tensor", 2, f"{LLAMA} --num-layers 2 --global-batch-size 2 {LORA} {TP} --bf16"),
        case(
            "tensor-pipeline-fp32",
            4,
            f"{LLAMA} --num-layers 4 --global-batch-size 4 {TP} {PP} --micro-batch-size 2",
            slow=True,
        ),
        case(
            "ring-data-recomputed",
            4,
            f"""{LLAMA} --num-layers 4 --global-batch-size 2 {CP} --bf16 --loss-chunk-size 32
            {RECOMPUTE} 1 --recompute-method uniform""",
            slow=True,
        ),
        case(
            "ulysses-packed-fp16",
            2,
            f"""{LLAMA} --num-layers 2 --global-batch-size 2 --micro-batch-size 2 {CP} --fp16
            --loss-scale 8 --context-parallel-algo ulysses_cp_algo --reset-attention-mask""",
            slow=True,
        ),
        case(
            "upstream-experts-prediction",
            4,
            f"{LLAMA} --num-layers 2 --global-batch-size 4 {MOE} {PP} --mtp-num-layers 1 --bf16",
            slow=True,
        ),
    ],
)
def test_a_plan_matches_a_real_run(ranks, flags, data_flags):
    (plan,) = plans((ranks, RUN, flags, data_flags))
    for stage, real in zip(plan["stages"], measure(ranks, RUN, flags, data_flags), strict=True):
        planned, sent = stage["memory"], real.pop("sent")
        assert real.pop("communicators") == sorted(
            (x["group"], tuple(x["ranks"]), x["set_by"] == "P2P_HCCL_BUFFSIZE")
            for x in stage["communicators"]
        )
        planned["total"] -= planned["hccl"]  # gloo has no such buffers.
        for name, size in real.items():
            tolerance = 0.05 if name in ("activations", "total") else 0.01
            assert planned[name] == pytest.approx(size, rel=tolerance), name
        for kind in stage["sent"].keys() - {"other"}:
            # A step's few scalars, such as the loss for the log, are not in a plan.
            assert sum(stage["sent"][kind].values()) == pytest.approx(sent[kind], abs=64), kind


def test_what_is_swapped_out_is_counted_on_the_host(data_flags):
    """On the CPU a real run has one memory, which holds both parts."""
    swaps = "--swap-optimizer --swap-attention"
    flags = f"{RUN} {LLAMA} --num-layers 4 --global-batch-size 1 {SHARDED} {swaps}"
    (plan,) = plans((1, flags, data_flags))
    (real,) = measure(1, flags, data_flags)
    device, host = (plan["stages"][0][name] for name in ("memory", "host_memory"))
    assert host["optimizer"] == real["optimizer"] == 12 * plan["parameters"]["total"]
    assert device["optimizer"] < 1024
    # Each layer's input, two norms, and attention's queries, keys, values and output, in bf16.
    assert host["activations"] >= 4 * 7 * 192 * 64 * 2
    activations = device["activations"] + host["activations"]
    assert activations == pytest.approx(real["activations"], rel=0.05)
    tensors = device["total"] - device["hccl"] + sum(host.values())
    assert tensors == pytest.approx(real["total"], rel=0.1)
