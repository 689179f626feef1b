#!/usr/bin/env bash
# Continue pretraining Mamba2 2.7B on 8 devices:
#
#   DATA=prefix TOKENIZER_MODEL=tokenizer.model LOAD_DIR=folder examples/mamba2.sh [flags]
#
# DATA is a prefix made by `mindspeed-adapter preprocess`, TOKENIZER_MODEL a SentencePiece file, and
# LOAD_DIR a Megatron checkpoint. Add `--save FOLDER` to keep the result.
# SMALL=1 reduces the sizes, for the CPU. Further flags override the recipe's.
set -euo pipefail

: "${DATA:?Set DATA to the prefix of an indexed dataset}"
: "${TOKENIZER_MODEL:?Set TOKENIZER_MODEL to a SentencePiece file}"
: "${LOAD_DIR:?Set LOAD_DIR to a checkpoint}"
export CUDA_DEVICE_MAX_CONNECTIONS=1 HCCL_CONNECT_TIMEOUT=3600
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True

if [[ ${SMALL:-0} == 1 ]]; then
    LAYERS=4 RECOMPUTED=3 HIDDEN=64 LENGTH=64
else
    LAYERS=64 RECOMPUTED=48 HIDDEN=2560 LENGTH=4096
fi

FLAGS=(
    --spec mindspeed_llm.tasks.models.spec.mamba_spec layer_spec
    --reuse-fp32-param
    --no-shared-storage
    --use-distributed-optimizer
    --use-flash-attn
    --use-mcore-models
    --tensor-model-parallel-size 1
    --pipeline-model-parallel-size 1
    --context-parallel-size 2
    --context-parallel-algo mamba_cp_algo
    --sequence-parallel
    --num-layers "$LAYERS"
    --group-query-attention
    --num-query-groups 8
    --mamba-num-groups 1
    --mamba-chunk-size 256
    --mamba-state-dim 128
    --mamba-d-conv 4
    --mamba-expand 2
    --mamba-head-dim 64
    --tokenizer-type GPTSentencePieceTokenizer
    --tokenizer-model "$TOKENIZER_MODEL"
    --hidden-size "$HIDDEN"
    --seq-length "$LENGTH"
    --max-position-embeddings 163840
    --micro-batch-size 1
    --global-batch-size 8
    --recompute-granularity full
    --recompute-method block
    --recompute-num-layers "$RECOMPUTED"
    --num-attention-heads 16
    --make-vocab-size-divisible-by 1
    --train-iters 15
    --lr-decay-style cosine
    --disable-bias-linear
    --attention-dropout 0.0
    --init-method-std 0.02
    --hidden-dropout 0.0
    --position-embedding-type none
    --normalization RMSNorm
    --use-fused-swiglu
    --use-fused-rmsnorm
    --overlap-param-gather
    --overlap-grad-reduce
    --swiglu
    --no-masked-softmax-fusion
    --attention-softmax-in-fp32
    --lr 2.5e-5
    --min-lr 2.5e-6
    --weight-decay 0.1
    --clip-grad 1.0
    --adam-beta1 0.9
    --adam-beta2 0.95
    --initial-loss-scale 65536
    --rotary-base 10000
    --no-gradient-accumulation-fusion
    --norm-epsilon 1e-6
    --no-load-optim
    --no-load-rng
    --finetune
    --log-throughput
    --bf16
    --ckpt-format torch
    --data-path "$DATA"
    --split 100,0,0
    --log-interval 1
    --save-interval 500
    --eval-interval 500
    --eval-iters 0
    --load "$LOAD_DIR"
    --no-save-rng
    --no-save-optim
    --transformer-impl local
    --distributed-backend nccl
)

torchrun --nproc-per-node 8 --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" \
    -m mindspeed_adapter.pretrain_mamba "${FLAGS[@]}" "$@"
