#!/usr/bin/env bash
# GSPO on GLM-4.7 355B-A32B, with 64 devices that train and 64 that generate:
#
#   HF_DIR=folder TORCH_DIST_DIR=folder PROMPTS=file EVAL=file DELTA_DIR=folder \
#       examples/glm-rl.sh [flags]
#
# HF_DIR is the model, and TORCH_DIST_DIR the same from `mindspeed-adapter import-hf`. PROMPTS and
# EVAL have the columns prompt and label. Deltas go through DELTA_DIR, or by broadcast without it.
# SMALL=1 reduces the sizes, for the CPU, and without HF_DIR makes a model and prompts of that size.
# Further flags override the recipe's.
set -euo pipefail
here=$(dirname "$0")

if [[ ${SMALL:-0} == 1 && -z ${HF_DIR:-} ]]; then
    made=$(mktemp -d "${TMPDIR:-/tmp}/glm-rl.XXXXXX")
    python "$here/tiny_glm.py" "$made"
    python -m mindspeed_adapter import-hf "$made/model" "$made/reference"
    HF_DIR=$made/model TORCH_DIST_DIR=$made/reference
    : "${PROMPTS:=$made/prompts.jsonl}" "${EVAL:=$made/eval.jsonl}"
fi

: "${HF_DIR:?Set HF_DIR to a Hugging Face model}"
: "${TORCH_DIST_DIR:?Set TORCH_DIST_DIR to a checkpoint of it}"
: "${PROMPTS:?Set PROMPTS to a file of prompts}"
: "${EVAL:?Set EVAL to a file of held-out prompts}"

FLAGS=(
    --disable-bias-linear
    --qk-layernorm
    --group-query-attention
    --num-attention-heads 96
    --num-query-groups 8
    --kv-channels 128
    --num-layers 92
    --hidden-size 5120
    --ffn-hidden-size 12288
    --add-qkv-bias
    --normalization RMSNorm
    --position-embedding-type rope
    --rotary-percent 0.5
    --swiglu
    --untie-embeddings-and-output-weights
    --vocab-size 151552
    --rotary-base 1000000
    --moe-ffn-hidden-size 1536
    --moe-shared-expert-intermediate-size 1536
    --moe-router-pre-softmax
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 0
    --moe-router-load-balancing-type seq_aux_loss
    --moe-token-dispatcher-type alltoall
    --moe-router-topk 8
    --moe-router-topk-scaling-factor 2.5
    --moe-layer-freq '[0]*3+[1]*89'
    --num-experts 160
    --moe-grouped-gemm
    --moe-router-dtype fp32
    --moe-permute-fusion
    --moe-aux-loss-coeff 0
    --actor-num-nodes 8
    --actor-num-gpus-per-node 8
    --rollout-num-gpus 64
    --hf-checkpoint "$HF_DIR"
    --ref-load "$TORCH_DIST_DIR"
    --prompt-data "$PROMPTS"
    --input-key prompt
    --label-key label
    --apply-chat-template
    --rollout-shuffle
    --rm-type deepscaler
    --num-rollout 3000
    --rollout-batch-size 64
    --n-samples-per-prompt 8
    --rollout-max-response-len 8192
    --rollout-temperature 1
    --num-steps-per-rollout 4
    --balance-data
    --rollout-stop-token-ids 151329 151336 151338
    --optimizer adam
    --lr 1e-6
    --lr-decay-style constant
    --weight-decay 0.1
    --adam-beta1 0.9
    --adam-beta2 0.98
    --optimizer-cpu-offload
    --overlap-cpu-optimizer-d2h-h2d
    --use-precision-aware-optimizer
    --advantage-estimator gspo
    --kl-loss-coef 0.00
    --kl-loss-type low_var_kl
    --kl-coef 0.00
    --entropy-coef 0.00
    --eps-clip 1e-4
    --eps-clip-high 2e-4
    --use-tis
    --tensor-model-parallel-size 8
    --sequence-parallel
    --pipeline-model-parallel-size 4
    --context-parallel-size 2
    --expert-model-parallel-size 16
    --expert-tensor-parallel-size 1
    --recompute-granularity full
    --recompute-method uniform
    --recompute-num-layers 1
    --use-dynamic-batch-size
    --max-tokens-per-gpu 16384
    --eval-interval 20
    --eval-prompt-data aime "$EVAL"
    --n-samples-per-eval-prompt 8
    --eval-max-response-len 8192
    --eval-top-p 1
    --rollout-num-gpus-per-engine 32
    --sglang-mem-fraction-static 0.7
    --sglang-enable-dp-attention
    --sglang-dp-size 4
    --sglang-ep-size 32
    --sglang-enable-dp-lm-head
    --sglang-moe-dense-tp-size 1
    --sglang-update-weight-delta-chunk-bytes 2147483648
    --sglang-update-weight-delta-read-workers 4
    --sglang-speculative-algorithm EAGLE
    --sglang-speculative-num-steps 3
    --sglang-speculative-eagle-topk 1
    --sglang-speculative-num-draft-tokens 4
    --update-weight-mode delta
    --attention-dropout 0.0
    --hidden-dropout 0.0
    --accumulate-allreduce-grads-in-fp32
    --attention-softmax-in-fp32
    --attention-backend flash
    --moe-token-dispatcher-type flex
    --moe-enable-deepep
    --update-weight-buffer-size 2147483648
)

if [[ -n ${DELTA_DIR:-} ]]; then
    FLAGS+=(--update-weight-transport disk --update-weight-encoding deltas_zstd)
    FLAGS+=(--update-weight-delta-dir "$DELTA_DIR")
else
    FLAGS+=(--update-weight-transport nccl --update-weight-encoding indices)
fi

if [[ ${SMALL:-0} == 1 ]]; then
    FLAGS+=(
        --num-layers 2 --moe-layer-freq '[0]*1+[1]*1' --hidden-size 64 --ffn-hidden-size 96
        --num-attention-heads 4 --num-query-groups 2 --kv-channels 16 --vocab-size 25
        --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 32
        --moe-shared-expert-intermediate-size 32
        --actor-num-nodes 1 --actor-num-gpus-per-node 4 --tensor-model-parallel-size 2
        --pipeline-model-parallel-size 2 --context-parallel-size 1 --expert-model-parallel-size 2
        --rollout-num-gpus 1 --rollout-num-gpus-per-engine 1 --max-tokens-per-gpu 256
        --num-rollout 3 --rollout-batch-size 16 --rollout-max-response-len 6
        --eval-max-response-len 6 --rollout-stop-token-ids 0
    )
fi

exec python "$here/train.py" "${FLAGS[@]}" "$@"
