"""A LoRA step on the dense shape, over 16 samples of real instruction lengths, against PEFT."""

from contextlib import ExitStack
from functools import partial
from itertools import accumulate, batched
from typing import Any

import numpy
import torch
import torch.nn.functional as F

from benchmarks.dense import CHEAP, MIB
from benchmarks.harness import (
    VOCAB,
    MegatronTrainer,
    Remote,
    Trainer,
    TransformersTrainer,
    median_step_seconds,
)
from mindspeed_adapter.platforms.devices import default_device

# Sixteen quantiles, shuffled, of LLaMA-Factory's Alpaca sample under SmolLM2's chat template.
LENGTHS = [238, 67, 125, 363, 84, 173, 54, 285, 497, 102, 62, 205, 149, 322, 74, 410]
MICRO_BATCH, SEQUENCE, RANK, ALPHA = 4, 512, 8, 16
LORA = {
    "lora_target_modules": ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],
    "lora_r": RANK,
    "lora_alpha": ALPHA,
    "lora_fusion": True,
}


class Instructions(Trainer):
    """A step covers every sample, in micro-batches padded to their longest, or to `padded`."""

    padded: int | None = None

    def shapes(self) -> list[tuple[int, int]]:
        longest = map(max, batched(LENGTHS, MICRO_BATCH))
        return [(MICRO_BATCH, self.padded or length + -length % 8) for length in longest]

    def text(self, length: int = 0) -> torch.Tensor:
        """The largest micro-batch."""
        rows, width = max(self.shapes())
        return torch.randint(VOCAB, (rows, width + 1)).to(default_device())

    def backward(self, text: torch.Tensor) -> None:
        for rows, width in self.shapes():
            self.loss(text[:rows, : width + 1]).backward()


class Peft(Instructions, TransformersTrainer):
    def build_model(self) -> torch.nn.Module:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        return get_peft_model(super().build_model(), config)

    def loss(self, text: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.model(text[:, :-1]).logits.flatten(0, 1), text[:, 1:].flatten())


class Unpadded(Instructions, MegatronTrainer):
    pass


class Padded(Unpadded):
    padded = SEQUENCE


class Packed(Unpadded):
    """As `--neat-pack` lays the samples out."""

    def backward(self, text: torch.Tensor) -> None:
        from megatron.core.packed_seq_params import PackedSeqParams

        from mindspeed_adapter.data.samples import best_fit

        packs = best_fit(numpy.arange(len(LENGTHS)), numpy.array(LENGTHS), SEQUENCE)
        for rows in batched(packs, MICRO_BATCH):
            documents = [[LENGTHS[index] for index in row] for row in rows]
            sizes = [n for row in documents for n in (*row, SEQUENCE - sum(row)) if n]
            ends = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=text.device)
            params = PackedSeqParams(
                "thd", ends, ends, max_seqlen_q=SEQUENCE, max_seqlen_kv=SEQUENCE
            )
            tokens = torch.randint(VOCAB, (1, sum(sizes)), device=text.device)
            self.model(
                tokens, None, None, labels=tokens, packed_seq_params=params
            ).mean().backward()


def measure() -> list[dict[str, Any]]:
    trainers = {
        "PEFT, unpadded": Remote(Peft),
        "unpadded": Remote(partial(Unpadded, **LORA)),
        "unpadded, cheap recomputation": Remote(partial(Unpadded, **LORA, **CHEAP)),
        f"padded to {SEQUENCE}": Remote(partial(Padded, **LORA)),
        f"packed into {SEQUENCE}": Remote(partial(Packed, **LORA)),
    }
    with ExitStack() as stack:
        for trainer in trainers.values():
            stack.enter_context(trainer)
        seconds = median_step_seconds(trainers, rounds=3)
        kept = {n: each(Trainer.kept_bytes) for n, each in trainers.items() if "unpadded" in n}
    peer = next(iter(trainers))
    return [
        {
            "run": name,
            "step (s)": round(seconds[name], 2),
            "speed / PEFT": round(seconds[peer] / seconds[name], 2),
            "useful tokens a second": round(sum(LENGTHS) / seconds[name]),
            "kept (MiB)": round(kept[name] / MIB, 1) if name in kept else "",
            "kept (%)": round(100 * kept[name] / kept[peer], 1) if name in kept else "",
        }
        for name in trainers
    ]
