"""The flags of parallel layouts and memory options, for every test."""

TP2 = "--tensor-model-parallel-size 2"
SP2 = f"{TP2} --sequence-parallel"
PP2 = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
CP2 = "--context-parallel-size 2"
EP2 = "--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"
BOTH = f"{SP2} {EP2} --expert-tensor-parallel-size 1"
# Small buckets, so that the output layer and the experts arrive in gathers of their own.
OVERLAPS = """
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 3000
"""
GROUPED = "--moe-grouped-gemm --moe-permute-fusion --gemm-gradient-accumulation-fusion"
OVERLAP = f"{GROUPED} --moe-alltoall-overlap-comm"
SHARED = "--moe-permute-fusion --moe-shared-expert-overlap"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
CHEAP = "--recompute-norm --recompute-activation-function --loss-chunk-size 16"
UNFUSED = """
    --no-use-fused-rmsnorm --no-use-fused-swiglu --no-use-fused-rotary-pos-emb --no-use-flash-attn
    --no-use-fused-cross-entropy --no-use-fused-adamw
"""
