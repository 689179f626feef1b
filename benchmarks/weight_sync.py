"""Weight sync of SmolLM2-135M in bf16, after GSPO steps at the GLM recipe's learning rate."""

import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.optimizer import on_ranks
from mindspeed_adapter.rl.engine import embedded, sampling
from mindspeed_adapter.rl.objective import Sample, advantages
from mindspeed_adapter.rl.sync import Encoder, Receiver
from mindspeed_adapter.rl.sync.parts import ENCODINGS
from mindspeed_adapter.rl.transport import parts_in, write_part

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROLLOUTS, GROUP, TARGET = 4, 2, 0.03
FLAGS = f"""
    --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --prompt-data unread --label-key label
    --rm-type math --num-rollout {ROLLOUTS} --rollout-batch-size 4 --n-samples-per-prompt {GROUP}
    --num-steps-per-rollout 4 --use-dynamic-batch-size --max-tokens-per-gpu 128
    --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98
    --advantage-estimator gspo --eps-clip 1e-4 --eps-clip-high 2e-4 --use-tis --no-one-logger
"""
Weights = dict[str, torch.Tensor]


class Link:
    """An encoder and a receiver, with a folder between them."""

    def __init__(self, name: str, source: str, folder: Path) -> None:
        is_delta = name != "full"
        self.encoder = Encoder(name if is_delta else "indices", deltas=is_delta)
        self.name, self.inbox = name, folder / "inbox"
        self.receiver = Receiver(source, folder / name, workers=1)

    def sync(self, weights: Weights, version: int) -> dict[str, Any]:
        start = time.perf_counter()
        for index, part in enumerate(self.encoder.encode(weights.items(), version)):
            write_part(self.inbox, 0, index, part)
        encoded, size = time.perf_counter(), sum(p.stat().st_size for p in parts_in(self.inbox))
        self.encoder.commit(self.receiver.apply(parts_in(self.inbox), version))
        applied = time.perf_counter()
        shutil.rmtree(self.inbox)
        return {
            "encoding": self.name,
            "density (%)": round(100 * self.encoder.changed / self.encoder.total, 2),
            "MB": round(size / 1e6, 2),
            "times smaller": round(sum(x.nbytes for x in weights.values()) / size, 1),
            "encode and write (s)": round(encoded - start, 2),
            "verify and apply (s)": round(applied - encoded, 2),
        }


def rollout(folder: Path, tokenizer: Any, draws: random.Random) -> list[Sample]:
    """Short responses to sums. The more digits, the higher the reward."""
    prompts = [
        tokenizer.encode(f"{draws.randrange(99)} + {draws.randrange(99)} =") for _ in range(4)
    ]
    requests = [
        sampling.Request(prompt, 32, 1, 1, -1, {0}, draws)
        for prompt in prompts
        for _ in range(GROUP)
    ]
    sampling.generate(embedded.load_model(str(folder)), requests)
    rewards = [float(sum(map(str.isdigit, tokenizer.decode(r.tokens)))) for r in requests]
    return [
        Sample(r.prompt + r.tokens, len(r.prompt), r.log_probabilities, advantage)
        for r, advantage in zip(requests, advantages(rewards, GROUP), strict=True)
    ]


def nudged(weights: Weights) -> Weights:
    """TARGET of the values, chosen at random, each moved to the next bf16."""
    return {
        name: (x.view(torch.int16) + (torch.rand(x.shape) < TARGET)).view(x.dtype)
        for name, x in weights.items()
    }


def run(folder: str, size: int, rank: int) -> list[dict[str, Any]]:
    from mindspeed_adapter.rl import options, trainer, weights

    torch.set_num_threads(1)
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    args = options.parse(["--hf-checkpoint", source, *FLAGS.split()])
    learner = trainer.Trainer(args, torch.distributed.FileStore(f"{folder}/store", 1))
    publisher, tokenizer = (
        weights.Publisher(args, learner.model),
        AutoTokenizer.from_pretrained(source),
    )
    rows, draws = [], random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        links = [Link(name, source, Path(scratch)) for name in ("full", *ENCODINGS)]
        for version in range(ROLLOUTS + 1):
            if version:
                learner.train(rollout(links[-1].receiver.folder, tokenizer, draws))
            now = {name: x.cpu() for name, x in publisher.tensors()}
            found = [{"after": f"rollout {version}"} | link.sync(now, version) for link in links]
            rows += found if version == ROLLOUTS else found[-1:] if version else []
        now = nudged(now)
        return rows + [{"after": "3% at random"} | x.sync(now, ROLLOUTS + 1) for x in links[1:]]


def measure() -> list[dict[str, Any]]:
    return on_ranks(1, run)[0]
