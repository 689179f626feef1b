"""The NPU path, counted and not timed: bytes outside matmuls and attention, waits and launches."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.npu import fake_npu, run_on_npu
from tests.support.training import LLAMA, TINY, run_launcher, words

TOKENS, VOCAB, MIB = 4096, 128256, 2**20
PRODUCTS = re.compile(r"\.(add|badd)?b?mm_?$|matmul|fusion_attention|linear")
UNTOUCHED = re.compile(r"empty|detach|alias|_unsafe_view|prim\.|c10d")
JOB = "--bf16 --train-iters 1 --mock-data --tokenizer-type NullTokenizer --vocab-size 63"
MICRO_BATCHES = {  # Of two layers.
    "packed micro-batch under TP": (
        2,
        "--tensor-model-parallel-size 2 --sequence-parallel --reset-attention-mask "
        "--reset-position-ids --fix-sub-seq-length 5",
    ),
    "micro-batch with one MoE layer": (
        1,
        "--num-experts 8 --moe-router-topk 2 --moe-layer-freq [0,1] --fix-router",
    ),
}
COMMON = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0,
    "attention_dropout": 0,
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "perform_initialization": False,
    "gradient_accumulation_fusion": True,
}


class Traffic(TorchDispatchMode):
    """An operator moves the bytes of its tensors. One that indexes moves only the named places."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), str(func.overloadpacket)
        if func.is_view or PRODUCTS.search(name) or UNTOUCHED.search(name):
            return result
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if re.search(r"gather$|embedding$|index(_select)?$", name):
            tensors = [result] * 2
        elif re.search(r"scatter(_add)?_$|index_(add|put)_$", name):
            tensors = [max((x for x in tensors if x is not args[0]), key=torch.numel)] * 3
        elif name.endswith("_npu_moe_token_unpermute"):
            tensors.pop()  # It hands its input back, for autograd.
        self.bytes[name] += sum(x.nbytes for x in tensors if x.device.type == "npu")
        return result


def gpt(config: Any) -> torch.nn.Module:
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False)
    return GPTModel(config, spec, VOCAB, TOKENS, position_embedding_type="rope")


def llama(layers: int) -> torch.nn.Module:
    from megatron.core.transformer import TransformerConfig

    widths = {"hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32}
    return gpt(TransformerConfig(num_layers=layers, num_query_groups=8, **widths, **COMMON))


def deepseek(layers: int) -> torch.nn.Module:
    """32 experts take the rows of all 256, as when experts are spread over ranks."""
    from megatron.core.transformer import MLATransformerConfig

    config = MLATransformerConfig(
        num_layers=layers,
        hidden_size=7168,
        num_attention_heads=128,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_layernorm=True,
        rope_type="rope",
        num_moe_experts=32,
        moe_ffn_hidden_size=2048,
        moe_shared_expert_intermediate_size=2048,
        moe_router_topk=8,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=True,
        moe_permute_fusion=True,
        **COMMON,
    )
    return gpt(config)


def mamba(layers: int) -> torch.nn.Module:
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer import TransformerConfig

    from mindspeed_adapter.specs.mamba_spec import layer_spec

    sizes = {"mamba_head_dim": 64, "mamba_state_dim": 128, "mamba_num_groups": 8}
    config = TransformerConfig(
        num_layers=layers, hidden_size=4096, num_attention_heads=32, **sizes, **COMMON
    )
    return HybridModel(config, layer_spec, VOCAB, TOKENS)


def _micro_batch(model: torch.nn.Module) -> Counter[str]:
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(model.config, reduction, model.npu().bfloat16())
    ids = torch.zeros(1, TOKENS, dtype=torch.long, device="npu")
    for _ in range(2):  # The first builds the tables.
        with Traffic() as traffic:
            model(ids, ids, None, labels=ids).mean().backward()
    return traffic.bytes


def traffic(build: Callable[[int], torch.nn.Module]) -> dict[str, Counter[str]]:
    """On one rank of the fake NPU: the bytes of a `layer`, and of the model's `ends`."""
    import numpy as np

    from benchmarks.harness import start_megatron
    from mindspeed_adapter.parallel.expert_plan import ExpertPlanner

    start_megatron()
    # Fake tensors have no counts to read, so the experts are balanced.
    ExpertPlanner.counts = lambda self, _: np.full(self.local, 8 * TOKENS // self.local)
    with fake_npu(item=lambda _: 1, allow_non_fake_inputs=True):
        one, two = (_micro_batch(build(layers)) for layers in (1, 2))
    return {"layer": two - one, "ends": one - (two - one)}


def floors() -> dict[Callable, int]:
    """A layer's MiB if each step were one bf16 kernel, with nothing recomputed or rearranged.

    docs/benchmarks.md derives the counts of passes.
    """

    def passes(*terms: tuple[int, int]) -> int:
        return sum(count * width for count, width in terms) * 2 * TOKENS // MIB

    inner, heads, experts = 8192, 128, 8 * 2048
    return {
        llama: passes((8, 14336), (20, 4096), (4, 40 * 128)),
        deepseek: passes(
            (8, experts + 2048), (8, experts), (20 + 12 + 36, 7168), (5, 2048), (4, heads * 64)
        ),
        mamba: passes((10, inner + 2048), (27 + 39, inner), (14, heads * 256), (11, 4096)),
    }


def per_micro_batch(ranks: int, flags: str) -> tuple[int, int]:
    """The waits and launches that one more micro-batch adds to a step, on the busiest rank."""
    one, two = (
        run_on_npu(
            ranks, run_launcher, words(TINY, LLAMA, JOB, flags, "--global-batch-size", str(n))
        ).cann
        for n in (2, 4)
    )
    pairs = list(zip(one, two, strict=True))
    waits = max(b.waits.total() - a.waits.total() for a, b in pairs)
    return waits, max(b.launches - a.launches for a, b in pairs)


def measure() -> list[dict[str, Any]]:
    rows = []
    for build, floor in floors().items():
        found = run_on_npu(1, traffic, build).results[0]
        name = build.__name__
        rows.append({"count": f"{name}, MiB a layer", "value": found["layer"].total() // MIB})
        rows[-1]["floor"] = floor
        if build is llama:
            ends = found["ends"].total() // MIB
            rows.append({"count": "embedding, output layer and loss, MiB", "value": ends})
    for name, (ranks, flags) in MICRO_BATCHES.items():
        counts = zip(("waits", "launches"), per_micro_batch(ranks, flags), strict=True)
        rows += [{"count": f"{name}, {kind}", "value": value} for kind, value in counts]
    return [row | {"floor": row.get("floor", "")} for row in rows]
