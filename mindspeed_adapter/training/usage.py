"""The launchers' `--help`. It loads neither torch nor Megatron."""

USAGE = """\
usage: torchrun --nproc-per-node N -m mindspeed_adapter.LAUNCHER FLAGS

LAUNCHER is pretrain_gpt or pretrain_mamba for text, and posttrain_gpt for instructions and pairs.

  torchrun --nproc-per-node 1 -m mindspeed_adapter.posttrain_gpt \\
      --hf-model HuggingFaceTB/SmolLM2-135M-Instruct --data-path alpaca.json \\
      --seq-length 512 --num-train-epochs 1 --lr 1e-5 --save ckpt
  mindspeed-adapter chat ckpt

Model
  --hf-model DIR_OR_HUB_ID          the architecture, the weights and the tokenizer
  --bf16                            train in bfloat16 (default: float32)
  --lora-target-modules NAME...     train only adapters, on these layers or `all`
  --lora-r N, --lora-alpha X        their rank and scale (default: 16, 32)

Data
  --data-path [WEIGHT] PATH...      raw JSON, JSONL, CSV, Parquet or text, or a prepared prefix
  --seq-length N                    tokens in a sequence. Longer samples are cut
  --split 98,2,0                    shares for training, validation and testing (default: 100,0,0)
  --map-keys JSON                   other names of columns
  --neat-pack                       fill each sequence with several samples
  --no-pad-to-seq-lengths           pad a micro-batch only to its longest sample

Training
  --stage sft|dpo                   instructions, or preference pairs (default: sft)
  --dpo-beta X, --dpo-loss-type T   default: 0.1, and sigmoid. Others: hinge, ipo, simpo
  --num-train-epochs X              the run's length, or else
  --train-iters N                   its steps
  --lr X                            the peak learning rate
  --lr-decay-style STYLE            linear (the default), cosine or constant
  --lr-warmup-fraction X            the share of the steps in which it rises
  --micro-batch-size N              sequences that a device takes at once (default: 1)
  --global-batch-size N             sequences in a step (default: one micro-batch a replica)

Memory and parallelism
  --tensor-model-parallel-size N    add --sequence-parallel
  --pipeline-model-parallel-size N
  --context-parallel-size N
  --expert-model-parallel-size N
  --use-distributed-optimizer       share the optimizer's state among the replicas
  --recompute-granularity full      add --recompute-method uniform --recompute-num-layers 1

Output
  --save DIR                        save at the end
  --save-interval N                 and every N steps
  --load DIR                        resume
  --eval-interval N                 validate every N steps, as well as at the end
  --tensorboard-dir DIR             or --wandb-project NAME --wandb-exp-name NAME
  --verbose                         print all of Megatron's lines

--help-all lists every flag. `mindspeed-adapter plan` checks a job's memory before it runs.
"""
