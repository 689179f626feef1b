#!/usr/bin/env bash
# Four runs on 8 devices: a synchronous save, its load, an asynchronous save, and its resume.
#
#   DATA=prefix TOKENIZER_MODEL=tokenizer.model SAVE_DIR=folder examples/checkpoint.sh [flags]
#
# DATA is a prefix made by `mindspeed-adapter preprocess`, and TOKENIZER_MODEL a SentencePiece file.
# SMALL=1 reduces the sizes, for the CPU. Further flags go to every run.
set -euo pipefail

: "${DATA:?Set DATA to the prefix of an indexed dataset}"
: "${TOKENIZER_MODEL:?Set TOKENIZER_MODEL to a SentencePiece file}"
: "${SAVE_DIR:?Set SAVE_DIR to a folder for the checkpoints}"
export CUDA_DEVICE_MAX_CONNECTIONS=1 STREAMS_PER_DEVICE=32

if [[ ${SMALL:-0} == 1 ]]; then
    HIDDEN=64 LENGTH=32
else
    HIDDEN=1024 LENGTH=1024
fi

FLAGS=(
    --transformer-impl transformer_engine
    --tensor-model-parallel-size 2
    --pipeline-model-parallel-size 2
    --sequence-parallel
    --num-layers 4
    --train-iters 1000
    --hidden-size "$HIDDEN"
    --num-attention-heads 16
    --seq-length "$LENGTH"
    --max-position-embeddings "$LENGTH"
    --tokenizer-type Llama2Tokenizer
    --tokenizer-model "$TOKENIZER_MODEL"
    --micro-batch-size 1
    --global-batch-size 4
    --lr 1.0e-4
    --lr-decay-style cosine
    --clip-grad 1.0
    --weight-decay 0.1
    --init-method-std 0.01
    --disable-bias-linear
    --position-embedding-type rope
    --no-bias-dropout-fusion
    --attention-dropout 0.0
    --hidden-dropout 0.0
    --bf16
    --data-path "$DATA"
    --split 949,50,1
    --log-throughput
    --log-interval 1
    --eval-interval 1000
    --eval-iters 10
)
EXTRA=("$@")

train() {
    torchrun --nproc-per-node 8 --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" \
        -m mindspeed_adapter.pretrain_gpt "${FLAGS[@]}" "$@" ${EXTRA[@]+"${EXTRA[@]}"}
}

echo "Run 1: synchronous save"
train --save "$SAVE_DIR/torch" --ckpt-format torch --save-interval 10 \
    --no-save-optim --no-save-rng --ckpt-fully-parallel-save --exit-interval 10

echo "Run 2: load what run 1 saved"
train --load "$SAVE_DIR/torch" --ckpt-format torch \
    --no-load-optim --no-load-rng --exit-interval 10

echo "Run 3: asynchronous save"
train --save "$SAVE_DIR/torch_dist" --ckpt-format torch_dist --save-interval 5 \
    --async-save --use-distributed-optimizer --ckpt-fully-parallel-save --exit-interval 15

echo "Run 4: resume from run 3"
train --load "$SAVE_DIR/torch_dist" --ckpt-format torch_dist \
    --use-distributed-optimizer --exit-interval 20
