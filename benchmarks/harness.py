"""The dense shape as trainers that take one step at a time, and a fair way to time them."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.storage import StorageTracker
from mindspeed_adapter import platforms
from mindspeed_adapter.patches import STOCK_VARIABLE
from mindspeed_adapter.platforms.devices import default_device

LAYERS, HIDDEN, MLP, HEADS, GROUPS, VOCAB, LENGTH = 4, 512, 1792, 8, 2, 8192, 2048
LR, DECAY, CLIP = 1e-4, 0.1, 1.0


class Trainer:
    """A step is forward, backward, gradient clipping and AdamW, on one sample."""

    model: Any

    def loss(self, text: torch.Tensor) -> torch.Tensor:
        """text: [1, S + 1]. Returns the mean loss."""
        raise NotImplementedError

    def update(self) -> None:
        """Clip, step, and clear the gradients."""
        raise NotImplementedError

    def backward(self, text: torch.Tensor) -> None:
        self.loss(text).backward()

    def text(self, length: int = LENGTH) -> torch.Tensor:
        return torch.randint(VOCAB, (1, length + 1)).to(default_device())

    def step_seconds(self, length: int = LENGTH) -> float:
        text, runtime = self.text(length), platforms.current().runtime
        # On one CPU thread, the process's own time is the wall time less other programs' turns.
        clock = time.process_time if platforms.current().name == "cpu" else time.perf_counter
        runtime.synchronize()
        start = clock()
        self.backward(text)
        self.update()
        runtime.synchronize()
        return clock() - start

    def kept_bytes(self, length: int = LENGTH) -> int:
        """What forward leaves allocated, with only the loss in hand."""
        text = self.text(length)
        with StorageTracker() as tracker:
            loss = self.loss(text)
        kept = tracker.live
        del loss
        return kept


class TransformersTrainer(Trainer):
    """As its own `Trainer` would run it: torch's flash attention and fused AdamW."""

    def __init__(self) -> None:
        self.model = self.build_model().to(default_device())
        parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(parameters, lr=LR, weight_decay=DECAY, fused=True)

    def build_model(self) -> torch.nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            num_hidden_layers=LAYERS,
            hidden_size=HIDDEN,
            intermediate_size=MLP,
            num_attention_heads=HEADS,
            num_key_value_heads=GROUPS,
            vocab_size=VOCAB,
            use_cache=False,
        )
        return LlamaForCausalLM(config)

    def loss(self, text: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.model(text[:, :-1]).logits[0], text[0, 1:])

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()


class MegatronTrainer(Trainer):
    """`options` go to `TransformerConfig`, and `optimizer_options` to `OptimizerConfig`."""

    def __init__(self, optimizer_options: dict[str, Any] | None = None, **options: Any) -> None:
        from megatron.core import distributed, optimizer

        start_megatron()
        dtype = torch.bfloat16 if options.get("bf16") else torch.float32
        self.config = self.build_config(
            num_layers=LAYERS,
            hidden_size=HIDDEN,
            ffn_hidden_size=MLP,
            num_attention_heads=HEADS,
            normalization="RMSNorm",
            activation_func=F.silu,
            gated_linear_unit=True,
            add_bias_linear=False,
            hidden_dropout=0,
            attention_dropout=0,
            params_dtype=dtype,
            gradient_accumulation_fusion=STOCK_VARIABLE not in os.environ,  # As in a launch.
            **options,
        )
        settings = optimizer.OptimizerConfig(
            lr=LR,
            weight_decay=DECAY,
            clip_grad=CLIP,
            bf16=self.config.bf16,
            params_dtype=dtype,
            **optimizer_options or {},
        )
        reduction = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=settings.use_distributed_optimizer
        )
        self.model = distributed.DistributedDataParallel(self.config, reduction, self.build_model())
        self.optimizer = optimizer.get_megatron_optimizer(settings, [self.model])

    def build_config(self, **options: Any) -> Any:
        from megatron.core.transformer import TransformerConfig

        return TransformerConfig(num_query_groups=GROUPS, **options)

    def build_model(self) -> torch.nn.Module:
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs
        from megatron.core.transformer.module import Float16Module

        spec = gpt_layer_specs.get_gpt_decoder_layer_specs(self.config, False, "RMSNorm")[0]
        model = GPTModel(self.config, spec, VOCAB, LENGTH, position_embedding_type="rope").cuda()
        return Float16Module(self.config, model) if self.config.bf16 else model

    def loss(self, text: torch.Tensor) -> torch.Tensor:
        return self.model(text[:, :-1], None, None, labels=text[:, 1:]).mean()

    def update(self) -> None:
        self.model.finish_grad_sync()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.zero_grad_buffer()


def start_megatron(**sizes: int) -> None:
    """One rank, unless the process was started as one of several. `sizes` are the layout's."""
    from megatron.core import parallel_state, tensor_parallel

    if not torch.distributed.is_initialized() and "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl")
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(**sizes)
        tensor_parallel.model_parallel_cuda_manual_seed(0)


_trainer: Any = None


def _build(make: Callable[[], Any]) -> None:
    global _trainer
    torch.set_num_threads(1)
    _trainer = make()


def _call(function: Callable, *args: Any) -> Any:
    return function(_trainer, *args)


class Remote(ProcessPoolExecutor):
    """A trainer in a process of its own, so that no contender inherits another's heap."""

    def __init__(self, make: Callable[[], Any], environ: dict[str, str] | None = None) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.make = make
        with mock.patch.dict(os.environ, environ or {}):
            self.built = self.submit(_build, make)

    def __call__(self, function: Callable, *args: Any) -> Any:
        """`function(trainer, *args)`, in that process."""
        self.built.result()
        return self.submit(_call, function, *args).result()


def median_step_seconds(trainers: dict[str, Remote], rounds: int = 5) -> dict[str, float]:
    """The trainers take turns, so that a slow spell of the machine falls on all of them."""
    for trainer in trainers.values():
        trainer(Trainer.step_seconds)  # The warm-up.
    times = [[each(Trainer.step_seconds) for each in trainers.values()] for _ in range(rounds)]
    return dict(zip(trainers, map(statistics.median, zip(*times, strict=True)), strict=True))
