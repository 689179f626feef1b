"""LoRA's losses, gradients and steps: against PEFT, and against the gradient of a whole weight."""

import functools
import re
import tempfile
from dataclasses import replace

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from peft import LoraConfig, get_peft_model
from transformers import Mamba2ForCausalLM

from benchmarks.harness import start_megatron
from mindspeed_adapter.lora.linear import adapt
from mindspeed_adapter.patching import wrap
from tests.hf import moe_models
from tests.support import llama, mamba, parity
from tests.support.layouts import (
    BOTH,
    CHEAP,
    EP2,
    FULL,
    GROUPED,
    INTERLEAVED,
    OVERLAP,
    OVERLAPS,
    PP2,
    SHARED,
    SP2,
    TP2,
)
from tests.support.names import to_megatron
from tests.support.npu import count_operators, run_on_npu
from tests.support.ranks import run_ranks
from tests.support.training import words

RANK, ALPHA = 3, 7
LORA = f"--lora-r {RANK} --lora-alpha {ALPHA} --lora-target-modules"
JOINED = {
    "self_attention.linear_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    "mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2": ["mlp.down_proj"],
}
SCRATCH = tempfile.TemporaryDirectory()


def with_adapters(tensors):
    tensors = {re.sub(r"base_model\.model\.|\.base_layer", "", n): x for n, x in tensors.items()}
    renamed = to_megatron(tensors)
    for layer in range(llama.LAYERS):
        for ours, theirs in JOINED.items():
            names = [f"model.layers.{layer}.{each}.lora_{{}}.default.weight" for each in theirs]
            groups = llama.GROUPS if "qkv" in ours else 1
            B = torch.cat([tensors[name.format("B")].view(groups, -1, RANK) for name in names], 1)
            renamed[f"decoder.layers.{layer}.{ours}.lora_A"] = tensors[names[0].format("A")]
            renamed[f"decoder.layers.{layer}.{ours}.lora_B"] = B.flatten(0, 1)
    return renamed


@functools.cache
def peft_reference():
    base = llama.build(tied=True)
    base.save_pretrained(folder := tempfile.mkdtemp(dir=SCRATCH.name))
    targets = [name for names in JOINED.values() for name in names]
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets))
    for layer in base.model.layers:
        for first, *others in JOINED.values():
            for name in others:
                layer.get_submodule(name).lora_A = layer.get_submodule(first).lora_A
    flags = f"--hf-model {folder} {LORA} linear_qkv linear_proj linear_fc1 linear_fc2"
    return parity.reference(model, with_adapters, flags, llama.LENGTH)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, "", marks=pytest.mark.slow),
        pytest.param(1, f"--lora-fusion {FULL}", marks=pytest.mark.slow),
        pytest.param(2, f"{SP2} {FULL}", marks=pytest.mark.releases),
        (2, f"{SP2} --lora-fusion {CHEAP}"),
        (2, f"{TP2} --lora-fusion"),
        pytest.param(2, f"{PP2} {CHEAP}", marks=pytest.mark.slow),
        (2, f"{INTERLEAVED} --lora-fusion"),
        (2, f"{OVERLAPS} --ddp-bucket-size 300"),
    ],
)
def test_three_steps_match_peft(ranks, flags):
    parity.assert_parity(peft_reference(), ranks, flags)


def keep_each_ranks_own_gradient():
    @wrap("mindspeed_adapter.lora.linear:Adapted.factors", reason="A deliberate fault.")
    def unshared(original, self, suffix=""):
        return self.lora_A, self.lora_B


def test_factors_that_drift_apart_are_seen():
    found = parity.errors(peft_reference(), 2, SP2, prepare=keep_each_ranks_own_gradient)
    assert found["gradient"][0] > 0.1


def as_lora(whole, pattern):
    """The first step of a full-weight reference, with each W split into a frozen part and s B A."""
    torch.manual_seed(0)
    initial, gradients, scale = dict(whole.initial), {}, ALPHA / RANK
    for name in [name for name in initial if re.search(rf"({pattern})\.weight", name)]:
        weight, gradient, stem = (
            initial[name],
            whole.gradients[0][name],
            name.removesuffix("weight"),
        )
        A, B = torch.randn(RANK, weight.shape[1]) / 8, torch.randn(len(weight), RANK) / 8
        initial |= {name: weight - scale * B @ A, f"{stem}lora_A": A, f"{stem}lora_B": B}
        gradients[f"{stem}lora_A"] = scale * B.T @ gradient
        gradients[f"{stem}lora_B"] = scale * gradient @ A.T
    losses = whole.losses[: parity.GLOBAL_BATCH]
    changes = {"initial": initial, "final": initial, "gradients": [gradients], "losses": losses}
    return replace(whole, **changes, is_loaded=False)


def assert_first_step(expected, ranks, *flags, run=run_ranks):
    flags = words(*flags, "--train-iters 1 --lr 0")
    outcome = run(ranks, parity.train_and_compare, expected, flags)
    assert {name for _, names in outcome.results for name in names} == expected.final.keys()
    for found, _ in outcome.results:
        assert all(error <= parity.FP32[kind] for kind, (error, _) in found.items()), found
    norm = torch.cat([x.flatten() for x in expected.gradients[0].values()]).norm().item()
    assert float(re.search(r"grad norm: (\S+)", outcome.log)[1]) == pytest.approx(norm, abs=1e-3)


MLA = "linear_qkv linear_q_up_proj linear_kv_up_proj linear_proj linear_fc1 linear_fc2"


@pytest.mark.parametrize(
    ("ranks", "flags", "run"),
    [
        (2, f"{BOTH} {OVERLAP} --lora-fusion {FULL}", run_ranks),
        (4, f"{SP2} {EP2} {GROUPED} {CHEAP}", run_on_npu),
        (2, f"{SP2} --moe-token-dispatcher-type alltoall {SHARED}", run_ranks),
        (2, PP2, run_ranks),
    ],
)
def test_mla_and_experts(ranks, flags, run):
    """The router's bias would move at the default rate, were it not frozen too."""
    folder, whole = moe_models.trained("kimi")
    flags = words("--hf-model", folder, LORA, MLA, flags, "--moe-router-bias-update-rate 0.1")
    assert_first_step(as_lora(whole, r"linear_\w+"), ranks, flags, run=run)


def test_mamba(tmp_path):
    Mamba2ForCausalLM(mamba.config(2)).save_pretrained(tmp_path)
    flags = words(
        "--hf-model", tmp_path, LORA, "in_proj out_proj", SP2, "--context-parallel-size 2"
    )
    assert_first_step(as_lora(mamba.reference(2), "in_proj|out_proj"), 4, flags, FULL)


def small_update_in_bf16(fused):
    start_megatron()
    options = {"lora_r": 1, "lora_alpha": 1, "lora_fusion": fused, "params_dtype": torch.bfloat16}
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, **options)
    layer = tensor_parallel.ColumnParallelLinear(
        2, 1, config=config, init_method=torch.nn.init.ones_, bias=False
    )
    adapt(layer.requires_grad_(False), config, [], 0)
    layer.lora_A.data[:], layer.lora_B.data[:] = torch.tensor([1.0, 0.0]), 2.0**-12
    with count_operators() as counts:
        out = layer(torch.tensor([[[1.0, -1.0]]], dtype=torch.bfloat16))[0]
    return out.item(), counts["aten.add"]


def test_fusion_keeps_an_update_that_the_weight_would_round_away():
    """It also needs no sum of its own."""
    assert run_ranks(1, small_update_in_bf16, True).results == [(2.0**-12, 0)]
    assert run_ranks(1, small_update_in_bf16, False).results == [(2.0**-12, 1)]
