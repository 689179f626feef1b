"""A LoRA checkpoint's weights: its factors, and their sum with the frozen ones."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.checkpoints.names import LORA_BASE_VERSION
from mindspeed_adapter.errors import AdapterError, require_version
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.hf.stored import PerRank, Sharded, open_checkpoint
from mindspeed_adapter.models.weights import EMBEDDING, Shape, WeightMapping

MODULUS = 2**61 - 1
PIECE = 1 << 22  # Elements at a time.


def checksum(tensor: Tensor, first_column: int = 0) -> int:
    """Of its values in bf16. Those of a matrix's shards add up to the matrix's."""
    rows = tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[:, None]
    start = first_column * (tensor.dim() > 1)
    places = torch.arange(start, start + rows.shape[1], device=rows.device) % 251 + 1
    total = places.new_zeros(())
    for piece in rows.split(max(PIECE // rows.shape[1], 1)):
        bits = piece.to(torch.bfloat16).contiguous().view(torch.int16).long()
        total = (total + (bits * (bits + places)).sum()) % MODULUS
    return int(total)


def other_base(checkpoint: object, place: object) -> AdapterError:
    return AdapterError(
        f"The adapters in {checkpoint} were trained over other weights than those now in {place}. "
        "Restore that model, or name it with --hf-model or --pretrained-checkpoint."
    )


def factors(weight: WeightMapping, rank: int) -> tuple[WeightMapping, WeightMapping]:
    """A and B of a stored matrix. B's rows lie as the matrix's do."""

    def factor(name: str, **changes: Any) -> WeightMapping:
        def renamed(key: str) -> str:
            return key.removesuffix("weight") + name

        stack = weight.stack and (renamed(weight.key), *weight.stack[1:])
        return replace(weight, name=renamed(weight.name), stack=stack, **changes)

    plain: dict[str, Any] = {"groups": 1, "partition_sizes": (), "sections": (), "views": {}}
    dims = (1 if weight.partition_dim == 1 else None, 0 if weight.partition_dim == 0 else None)
    rows = {name: (shape[0], rank) for name, shape in weight.parts.items()}
    views = {name: x._replace(shape=(x.shape[0], rank)) for name, x in weight.views.items()}
    sections = tuple(str(index) for index in range(len(weight.partition_sizes)))
    return (
        factor("lora_A", parts={"A": (rank, weight.shape[1])}, partition_dim=dims[0], **plain),
        factor("lora_B", parts=rows, partition_dim=dims[1], sections=sections, views=views),
    )


class Merged:
    """Reads as a checkpoint does whose weights are W + (alpha / r) B A."""

    def __init__(self, stored: Sharded | PerRank, args: Namespace, home: str | None) -> None:
        """`home` is the Hugging Face model that the run started from, if any."""
        self.stored, self.args, self.arguments = stored, args, stored.arguments
        self.home, self.rank = home, args.lora_r
        record = self.arguments.get("lora_base") or {}
        require_version(record, LORA_BASE_VERSION)
        self.base_checkpoint: str | None = record["checkpoint"] if record else None
        self.base: Any = stored
        self.fingerprint: int | None = record.get("fingerprint")

    def find_base(self, is_named: bool) -> None:
        """Under `--lora-ckpt-filter`, the frozen weights are where the run found them.

        `is_named` tells that the user named `home`, which may then stand in for a lost checkpoint.
        """
        if self.stored.shape(WeightMapping(EMBEDDING, {}, partition_dim=0)):
            return
        if self.base_checkpoint and (Path(self.base_checkpoint).exists() or not is_named):
            self.base = open_checkpoint(Path(self.base_checkpoint))
            if isinstance(self.base, PerRank):
                self.base.find_tensors(Namespace(**vars(self.args) | self.base.arguments))
        elif self.home:
            self.base = _HuggingFace(Source(self.home), self.args)
        else:
            raise AdapterError(
                "The checkpoint has only adapters. Name their model with --hf-model."
            )

    def check_base(self, weights: list[WeightMapping]) -> None:
        if self.base is self.stored or self.fingerprint is None:
            return
        dtype = self.arguments["params_dtype"]  # The run rounded them to it.
        tensors = (self.base.read(w).to(torch.float32 if w.is_float32 else dtype) for w in weights)
        rows = (x[: w.shape[0]] for x, w in zip(tensors, weights, strict=True))
        if sum(map(checksum, rows)) % MODULUS != self.fingerprint:
            raise other_base(self.stored.folder, self.base.folder)

    def adapted(
        self, weights: list[WeightMapping]
    ) -> dict[str, tuple[WeightMapping, WeightMapping]]:
        pairs = {w.name: factors(w, self.rank) for w in weights if len(w.shape) == 2}
        return {name: pair for name, pair in pairs.items() if self.stored.shape(pair[0])}

    def extra(self, weights: list[WeightMapping]) -> set[str]:
        pairs = self.adapted(weights).values()
        return self.stored.extra(weights + [factor for pair in pairs for factor in pair])

    def shape(self, weight: WeightMapping) -> Shape | None:
        return self.base.shape(weight)

    def read(self, weight: WeightMapping) -> Tensor:
        """An adapted weight comes in fp32, so that it is rounded once, or not at all."""
        whole = self.base.read(weight)
        for pair in self.adapted([weight]).values():
            A, B = (self.stored.read(factor).float() for factor in pair)
            whole = whole.float().addmm_(B, A, alpha=self.args.lora_alpha / self.rank)
        return whole


class _HuggingFace:
    """A Hugging Face model, read as a checkpoint is."""

    def __init__(self, source: Source, args: Namespace) -> None:
        source.download()
        self.folder = source.folder
        self.source, self.shapes = source, {w.name: w.shape for w in source.open(args)}

    def shape(self, weight: WeightMapping) -> Shape | None:
        return self.shapes.get(weight.name)

    def read(self, weight: WeightMapping) -> Tensor:
        whole = torch.empty(weight.shape, dtype=self.source.dtype(next(iter(weight.stored))))
        weight.fill(whole, (0,) * whole.dim(), self.source.read)
        return whole
