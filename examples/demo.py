"""Train a small Llama on Python's own help text: two ranks, tensor and sequence parallelism."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece

FOLDER = Path("out/demo")
TOKENIZER = f"--tokenizer-type Llama2Tokenizer --tokenizer-model {FOLDER}/tokenizer.model"
PREPROCESS = f"""
    -m mindspeed_adapter preprocess --input {FOLDER}/help.jsonl --output-prefix {FOLDER}/help
    --append-eod {TOKENIZER}
"""
TRAIN = f"""
    -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0
    --local-addr 127.0.0.1 -m mindspeed_adapter.pretrain_gpt
    --spec mindspeed_adapter.specs.llama_spec layer_spec
    --tensor-model-parallel-size 2 --sequence-parallel
    --num-layers 2 --hidden-size 128 --ffn-hidden-size 384 --num-attention-heads 4
    --group-query-attention --num-query-groups 2 --normalization RMSNorm --swiglu
    --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights
    --attention-dropout 0 --hidden-dropout 0 --seq-length 128 --max-position-embeddings 128
    --micro-batch-size 8 --global-batch-size 8 --train-iters 150
    --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-iters 10
    --data-path {FOLDER}/help_text_document --split 90,10,0 {TOKENIZER} --num-workers 0
    --log-interval 10 --eval-iters 4 --no-one-logger
"""


def write_text_and_tokenizer() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    texts = [topics[name] for name in sorted(topics)]
    (FOLDER / "help.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_prefix=FOLDER / "tokenizer",
        vocab_size=1024,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )


def train() -> list[float]:
    """Show the summary and the losses as they come, and keep the whole log in a file."""
    # Megatron asks for the last on GPUs.
    defaults = {"OMP_NUM_THREADS": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    command = [sys.executable, *TRAIN.split()]
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    losses, log = [], []
    with subprocess.Popen(command, env=defaults | dict(os.environ), **pipe) as job:
        for line in job.stdout:
            log.append(line)
            if step := re.search(r"iteration +(\d+)/.*lm loss: (\S+)", line):
                losses.append(float(step[2]))
                print(f"step {step[1]:>3}  loss {losses[-1]:.3f}  {'#' * round(7 * losses[-1])}")
            elif held_out := re.search(r"validation loss.*value: (\S+)", line):
                print(f"held-out loss  {float(held_out[1]):.3f}")
            elif re.match(r"mindspeed_adapter \d|  (platform|patches|features):", line):
                print(line, end="")
    (FOLDER / "train.log").write_text("".join(log))
    if job.returncode:
        sys.exit(f"{''.join(log[-60:])}\nTraining failed. The whole log is {FOLDER}/train.log.")
    return losses


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)
    start = time.monotonic()
    print("Preparing Python's help text ...")
    write_text_and_tokenizer()
    subprocess.run([sys.executable, *PREPROCESS.split()], check=True)
    print("\nTraining on two ranks ...")
    losses = train()
    seconds = time.monotonic() - start
    print(f"\nThe loss went from {losses[0]:.2f} to {losses[-1]:.2f}, in {seconds:.0f} s in all.")
    print(f"Megatron's own log is {FOLDER}/train.log.")


if __name__ == "__main__":
    main()
