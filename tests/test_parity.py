"""Per-token losses, gradients and three optimizer steps match transformers, for every family.

A family joins by a row of `FAMILIES`. Between them, the rows' `layouts` cover every layout, and
each family meets a split of its weights. `wider` repeats layouts that another family has covered.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hf import models, moe_models
from tests.support import deepseek, kinds, llama, mamba, moe, parity, recent
from tests.support.layouts import (
    BOTH,
    CHEAP,
    CP2,
    EP2,
    FULL,
    GROUPED,
    INTERLEAVED,
    OVERLAP,
    OVERLAPS,
    PP2,
    SELECTIVE,
    SP2,
    TP2,
    UNFUSED,
)
from tests.support.ranks import run_ranks
from tests.support.training import logged_flops, words

BLOCK = "--recompute-granularity full --recompute-num-layers 3 --recompute-method block"
LAYOUTS = {
    "one": (1, ""),
    "full": (1, FULL),
    "selective": (1, f"{SELECTIVE} core_attn layernorm mlp"),
    "SP": (2, SP2),
    "SP-local": (2, f"{SP2} --transformer-impl local"),
    "SP-cheap": (2, f"{SP2} {CHEAP}"),
    "SP-full-cheap": (2, f"{SP2} {FULL} {CHEAP}"),
    "SP-unfused": (2, f"{SP2} {UNFUSED} --recompute-activation-function"),
    "TP-local": (2, f"{TP2} --transformer-impl local"),
    "TP-cheap": (2, f"{TP2} {CHEAP}"),
    "TP-full-cheap": (2, f"{TP2} {FULL} {CHEAP}"),
    "TP4": (4, "--tensor-model-parallel-size 4"),  # More ranks than KV heads.
    "SP4": (4, "--tensor-model-parallel-size 4 --sequence-parallel"),
    "PP": (2, PP2),
    "PP-cheap": (2, f"{PP2} {CHEAP}"),
    "VPP": (2, INTERLEAVED),
    "VPP-cheap": (2, f"{INTERLEAVED} {CHEAP}"),
    "DP": (2, OVERLAPS),
    "DP-cheap": (2, f"{OVERLAPS} {CHEAP}"),
    "SP-VPP-DP": (8, f"{SP2} {INTERLEAVED} {OVERLAPS} {CHEAP}"),
    # `tests/context` has the algorithms and the packed sequences.
    "CP-block": (2, f"{CP2} --context-parallel-algo mamba_cp_algo {BLOCK} {OVERLAPS}"),
    "CP4": (4, "--context-parallel-size 4"),
    "SP-CP": (4, f"{SP2} {CP2} {FULL} --recompute-num-layers 3 {CHEAP}"),
    "TP-CP": (4, f"{TP2} {CP2}"),
    "SP-ulysses-cheap": (4, f"{SP2} {CP2} --context-parallel-algo ulysses_cp_algo {CHEAP}"),
    # For experts.
    "DP-grouped": (2, f"--moe-grouped-gemm {OVERLAPS}"),
    "PP-grouped": (2, f"{PP2} {GROUPED}"),
    "EP": (2, f"{EP2} {GROUPED}"),
    "EP-overlap": (2, f"{EP2} {OVERLAP} --moe-permutation-async-comm {FULL} {OVERLAPS}"),
    "EP-DP": (4, f"{EP2} {OVERLAP} {OVERLAPS} {CHEAP}"),
    "EP-SP": (2, f"{BOTH} {OVERLAP}"),
    "EP-VPP": (4, f"{INTERLEAVED} {EP2} {OVERLAP} {FULL} {CHEAP}"),
    "EP-alltoall": (2, f"{EP2} --moe-token-dispatcher-type alltoall"),  # Megatron's own.
    "EP-swap": (2, f"{EP2} {GROUPED} --swap-attention --recompute-num-layers 1"),
    "ETP": (2, f"{SP2} {GROUPED} {CHEAP}"),
    "EP-ETP": (4, f"{SP2} {EP2} {GROUPED} {FULL}"),
    "EP-ETP-overlap": (4, f"{SP2} {EP2} {OVERLAP}"),
    # For MLA.
    "unpadded": (1, f"{GROUPED} --mla-fa-without-pad {CHEAP}"),
    "SP-up": (2, f"{SP2} {SELECTIVE} mla_up_proj {CHEAP}"),
    "TP-rope": (2, f"{TP2} --rope-type rope {CHEAP}"),
    "TP-split": (2, f"{TP2} --mla-mm-split --recompute-mla-up-proj {FULL}"),
    "EP-SP-selective": (2, f"{BOTH} {GROUPED} {SELECTIVE} mla_up_proj core_attn moe"),
    "EP-ETP-up": (4, f"{SP2} {EP2} {OVERLAP} {OVERLAPS} {CHEAP} {SELECTIVE} mla_up_proj"),
}


class Family(NamedTuple):
    reference: Callable[[], parity.Reference]
    layouts: str  # The one with a `!` runs on every release of Megatron in CI.
    wider: str = ""
    flags: str = ""


def published(kind):
    """Its weights are loaded from its Hugging Face folder."""
    return partial(moe_models.from_folder, kind)


class Dense:
    """A model without experts, from its config.json alone. It is exported and counted too."""

    def __init__(self, model_type, **entries):
        self.config = {"model_type": model_type, "pad_token_id": None, **models.SIZES, **entries}

    @cached_property
    def trained(self):
        config = AutoConfig.for_model(**self.config)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        return moe_models.train(model, None, models.LENGTH)

    def __call__(self):
        folder, expected = self.trained
        return replace(expected, flags=f"--hf-model {folder} --seq-length {models.LENGTH}")


FAMILIES = {
    "llama": Family(
        llama.reference,
        "one full selective SP-full-cheap! SP-unfused TP-cheap TP4 PP VPP DP-cheap",
        "SP DP SP-VPP-DP",
        llama.SPEC,
    ),
    "llama, no spec": Family(llama.reference, "SP SP-local"),
    "llama, tied": Family(partial(llama.reference, tied=True), "PP-cheap SP-cheap DP"),
    "llama 3": Family(partial(llama.reference, scaled=True), "one", flags=llama.SCALING_FLAGS),
    "qwen3": Family(Dense("qwen3", head_dim=12), "TP-CP"),
    "gemma2": Family(
        Dense(
            "gemma2",
            head_dim=12,
            sliding_window=5,
            query_pre_attn_scalar=3,
            attn_logit_softcapping=2.0,
            final_logit_softcapping=3.0,
        ),
        "one TP-CP! SP-ulysses-cheap",
        "SP-full-cheap VPP DP",
    ),
    "mamba": Family(mamba.reference, "one CP-block CP4", "PP"),
    "mamba, 2 groups": Family(partial(mamba.reference, 2), "TP-cheap"),
    "mamba, 4 groups": Family(partial(mamba.reference, 4), "SP-CP! DP-cheap"),
    "mamba, tied": Family(partial(mamba.reference, tied=True), "VPP-cheap"),
    "qwen3-moe": Family(moe.reference, "DP-grouped EP-DP EP-ETP-overlap", "EP-overlap"),
    "deepseek": Family(
        deepseek.reference,
        "one unpadded EP-overlap EP-SP-selective! SP-unfused",
        "EP PP-grouped EP-SP EP-ETP EP-ETP-up EP-VPP",
        deepseek.SPEC,
    ),
    "dense MLA": Family(
        partial(deepseek.reference, experts=False), "TP-local TP-full-cheap TP-split"
    ),
    "MLA, whole queries": Family(
        partial(deepseek.reference, q_rank=None, yarn=False, experts=False), "SP-up TP-rope"
    ),
    "published qwen3, sparse": Family(published("qwen3, sparse and unnormalised"), "one"),
    "published qwen3": Family(published("qwen3"), "EP-overlap", "ETP PP-grouped EP-SP"),
    "published glm": Family(published("glm"), "EP-SP!", "EP-ETP PP-grouped"),
    "published mixtral": Family(published("mixtral"), "ETP", "EP-overlap PP-grouped"),
    "qwen3.5": Family(partial(recent.reference, "qwen3_5_text"), "one CP4 TP-cheap", "VPP DP"),
    "qwen3.5-moe": Family(
        partial(recent.reference, "qwen3_5_moe_text"), "SP-CP! EP-overlap", "EP-VPP"
    ),
    "qwen3-next": Family(partial(recent.reference, "qwen3_next"), "EP-SP", "SP-CP PP-grouped"),
    "gpt-oss": Family(
        partial(recent.reference, "gpt_oss"),
        "one SP-CP! EP-overlap",
        "SP-ulysses-cheap CP4 EP-VPP",
        "--expert-tensor-parallel-size 1",  # Megatron does not split experts that have biases.
    ),
    "deepseek-v3.2": Family(partial(recent.reference, "deepseek_v32"), "one EP-SP", "CP4 EP-VPP"),
    "glm-5": Family(partial(recent.reference, "glm_moe_dsa"), "SP-CP! PP-grouped", "EP-overlap"),
    "deepseek-v4": Family(
        partial(recent.reference, "deepseek_v4"), "one SP-CP! PP-cheap", "EP-SP CP4 EP-VPP"
    ),
    "longcat": Family(
        partial(kinds.reference, "longcat_flash"),
        "one EP-SP-selective! EP-overlap",
        "SP-CP EP-VPP ETP EP-ETP-up EP-alltoall EP-swap",
    ),
    "glm-4": Family(partial(kinds.reference, "glm4"), "SP-cheap", "one PP TP-CP"),
    "glm-4, no output norms": Family(partial(kinds.reference, "glm"), "", "one TP-cheap"),
    "deepseek-v2": Family(partial(kinds.reference, "deepseek_v2"), "one SP-CP!", "EP-SP EP-VPP"),
    "deepseek-v2-lite": Family(partial(kinds.reference, "deepseek_v2, lite"), "", "one EP-SP"),
    "qwen2-moe": Family(partial(kinds.reference, "qwen2_moe"), "EP-SP", "one ETP"),
    "ling": Family(partial(kinds.reference, "bailing_moe"), "EP-SP", "one PP-grouped"),
    "hunyuan 3": Family(partial(kinds.reference, "hy_v3"), "", "one EP-SP"),
    "minimax": Family(partial(kinds.reference, "minimax_m2"), "one EP-SP!", "SP4 SP-CP"),
    "seed-oss": Family(partial(kinds.reference, "seed_oss"), "", "one SP-cheap"),
    "phi-3": Family(partial(kinds.reference, "phi3"), "TP-CP!", "one"),
    "phi-3, short": Family(partial(kinds.reference, "phi3, short"), "", "one SP-unfused"),
    "gemma3": Family(partial(kinds.reference, "gemma3_text"), "TP-CP!", "one VPP SP-full-cheap"),
    "nemotron-h": Family(partial(kinds.reference, "nemotron_h"), "one SP-CP!", "EP PP-grouped ETP"),
    "nemotron-h, dense": Family(partial(kinds.reference, "nemotron_h, dense"), "", "one TP-cheap"),
    "plm": Family(partial(kinds.reference, "plm"), "", "one SP-cheap"),
    "published kimi": Family(published("kimi"), "PP-grouped", "EP-ETP EP-overlap"),
}


def cases():
    for name, family in FAMILIES.items():
        for word in family.layouts.split():
            marks = [pytest.mark.releases] * word.endswith("!")
            yield pytest.param(name, word.rstrip("!"), marks=marks)
        yield from (pytest.param(name, x, marks=pytest.mark.slow) for x in family.wider.split())


@pytest.mark.parametrize(("name", "layout"), list(cases()))
def test_fp32(name, layout):
    parity.assert_parity(FAMILIES[name].reference(), *LAYOUTS[layout], FAMILIES[name].flags)


DENSE = [name for name, family in FAMILIES.items() if isinstance(family.reference, Dense)]


@pytest.mark.parametrize("name", DENSE)
def test_it_comes_back_unchanged(name, tmp_path):
    source, (imported, saved, out) = (
        FAMILIES[name].reference.trained[0],
        (tmp_path / x for x in "abc"),
    )
    assert models.command("import-hf", source, imported) == 0
    flags = (
        "--use-checkpoint-args --load",
        imported,
        models.NO_TEXT,
        models.saving(saved, "torch"),
    )
    models.assert_close(models.our_losses(2, *flags, SP2), models.their_losses(source))
    assert models.command("export-hf", saved, out) == 0
    models.assert_identical(models.tensors(out), models.tensors(source))
    assert (
        len({json.dumps(json.loads((x / "config.json").read_text())) for x in (source, out)}) == 1
    )


@pytest.mark.releases
@pytest.mark.parametrize("name", DENSE)
def test_log_throughput_counts_each_matmul(name):
    expected, config = FAMILIES[name].reference(), FAMILIES[name].reference.config
    count = sum(x.numel() for n, x in expected.initial.items() if x.dim() == 2 and "decoder" in n)
    count += config["vocab_size"] * config["hidden_size"]
    count += (
        config["num_hidden_layers"]
        * config["num_attention_heads"]
        * config["head_dim"]
        * models.LENGTH
    )
    one = "--mock-data --train-iters 1 --micro-batch-size 1 --global-batch-size 1"
    (flops,) = run_ranks(1, logged_flops, words(parity.TRAINING, expected.flags, one)).results
    assert flops == 6 * models.LENGTH * count
