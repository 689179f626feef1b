#!/usr/bin/env bash
# Tune the first 8 layers of Llama 3 8B with LoRA, on 8 pipeline stages:
#
#   DATA=alpaca.parquet HF_DIR=folder WORK_DIR=folder examples/llama3-lora.sh [flags]
#
# DATA is a raw Alpaca file, and HF_DIR the Hugging Face model. WORK_DIR gets the prepared data and
# the converted model. Add `--save FOLDER` to keep the result.
# SMALL=1 reduces the sizes, for a small model on the CPU. Further flags override the recipe's.
set -euo pipefail

: "${DATA:?Set DATA to a file of instructions}"
: "${HF_DIR:?Set HF_DIR to the folder of a Hugging Face model}"
: "${WORK_DIR:?Set WORK_DIR to a folder for the prepared data and the converted model}"
export CUDA_DEVICE_MAX_CONNECTIONS=1

if [[ ${SMALL:-0} == 1 ]]; then
    HIDDEN=64 MLP=96 LENGTH=256
else
    HIDDEN=4096 MLP=14336 LENGTH=8192
fi

FLAGS=(
    --stage sft
    --tensor-model-parallel-size 1
    --pipeline-model-parallel-size 8
    --use-mcore-models
    --micro-batch-size 1
    --global-batch-size 8
    --sequence-parallel
    --use-flash-attn
    --prompt-type llama3
    --no-pad-to-seq-lengths
    --use-rotary-position-embeddings
    --rope-scaling-type llama3
    --rope-scaling-factor 8.0
    --rotary-percent 1.0
    --low-freq-factor 1.0
    --high-freq-factor 4.0
    --original-max-position-embeddings 8192
    --tokenizer-type PretrainedFromHF
    --tokenizer-name-or-path "$HF_DIR"
    --tokenizer-not-use-fast
    --num-layers 8
    --hidden-size "$HIDDEN"
    --ffn-hidden-size "$MLP"
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 8
    --seq-length "$LENGTH"
    --max-position-embeddings 8192
    --make-vocab-size-divisible-by 1
    --padded-vocab-size 128256
    --untie-embeddings-and-output-weights
    --disable-bias-linear
    --attention-dropout 0.0
    --init-method-std 0.02
    --hidden-dropout 0.0
    --position-embedding-type rope
    --rotary-base 500000
    --normalization RMSNorm
    --norm-epsilon 1e-5
    --swiglu
    --no-masked-softmax-fusion
    --attention-softmax-in-fp32
    --lr 1e-6
    --train-iters 15
    --lr-decay-style cosine
    --weight-decay 0.0
    --clip-grad 1.0
    --adam-beta1 0.9
    --adam-beta2 0.999
    --initial-loss-scale 4096
    --finetune
    --is-instruction-dataset
    --no-gradient-accumulation-fusion
    --no-load-optim
    --no-load-rng
    --bf16
    --seed 42
    --vocab-size 128256
    --ckpt-format torch
    --data-path "$DATA"
    --split 100,0,0
    --handler-name AlpacaStyleInstructionHandler
    --output-prefix "$WORK_DIR/data/alpaca"
    --lora-r 8
    --lora-alpha 16
    --lora-fusion
    --lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2
    --log-interval 1
    --save-interval 2000
    --eval-interval 2000
    --eval-iters 10
    --load "$HF_DIR"
    --distributed-backend nccl
    --enable-hf2mg-convert
    --model-type-hf llama2
    --transformer-impl local
    --mg-save-dir "$WORK_DIR/converted"
)

torchrun --nproc-per-node 8 --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" \
    -m mindspeed_adapter.posttrain_gpt "${FLAGS[@]}" "$@"
