"""Bad MLA, YaRN and routing flags are refused at start-up, and good ones become upstream's."""

import sys
from argparse import ArgumentParser, Namespace

import pytest
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.training.arguments import add_megatron_arguments

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.models.family import mindspeed_specs
from tests.support.layouts import SP2
from tests.support.ranks import run_ranks
from tests.support.training import LLAMA, TINY, try_each, words

COMMON = words(TINY, LLAMA, "--mock-data --tokenizer-type NullTokenizer --vocab-size 64")
SPEC = "--spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec"
MLA, YARN = "--multi-latent-attention", "--rope-scaling-type yarn"
MOE = "--num-experts 6 --moe-ffn-hidden-size 8"
EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
GROUPS, KEPT = "--moe-router-num-groups", "--moe-router-group-topk"
ORIGINAL = "--rope-scaling-original-max-position-embeddings"
LONGCAT, MINIMAX = (SPEC.replace("deepseek", name) for name in ("longcat", "minimax"))
LONGROPE = f"--rope-scaling-type longrope {ORIGINAL} 8 --long-factor 2 --short-factor 1"
CAUSES = {
    f"--num-experts 5 {EP} 2": f"--num-experts 5 is not a multiple of {EP} 2. Use 4 or 6",
    f"{MOE} {EP} 3": "needs a multiple of 3 ranks, but the world size is 2",
    f"{MOE} {EP} 2 {SP2}": f"{EP} 2 x {ETP} 2 (by default, --tensor-model-parallel-size) x",
    f"{MOE} {EP} 0": "must be at least 1",
    f"{EP} 2": f"{EP} 2 needs --num-experts",
    f"{MOE} {ETP} 2 --moe-ffn-hidden-size 7": f"--moe-ffn-hidden-size 7 is not a multiple of {ETP}",
    f"{MOE} {SP2} --moe-shared-expert-intermediate-size 7": "-size 7 is not a multiple of --tensor",
    f"{MOE} --tensor-model-parallel-size 2": "only with --sequence-parallel",
    f"{MOE} --moe-router-topk 7": "--moe-router-topk is 7. It must be from 1 to --num-experts 6",
    f"{MOE} {GROUPS} 4 {KEPT} 2": f"{GROUPS} 4 does not divide --num-experts 6",
    f"{MOE} {GROUPS} 3": f"would have no effect. Add {KEPT}",
    f"{MOE} {KEPT} 2": f"{KEPT} needs {GROUPS}",
    f"{MOE} {GROUPS} 3 {KEPT} 1 --moe-router-topk 3": "leaves 2 experts, fewer than",
    f"{MOE} {GROUPS} 2 {KEPT} 3": f"{KEPT} 3 exceeds",
    f"{MOE} {GROUPS} 6 {KEPT} 3": f"{KEPT} 3 exceeds",
    f"{MOE} --first-k-dense-replace 2": "leaves no layer with experts",
    f"{MOE} --moe-layer-freq 0 --first-k-dense-replace 1": "--moe-layer-freq is 0",
    f"{MOE} --moe-layer-freq [1,0,1]": "for each of --num-layers 2",
    f"{MOE} --n-shared-experts -1": "--n-shared-experts must be 0 or more",
    f"{MOE} --n-shared-experts 2 --moe-shared-expert-intermediate-size 8": "makes 16 channels",
    f"{MOE} --seq-aux --moe-router-load-balancing-type sinkhorn": "--seq-aux does not combine",
    f"{MOE} --fix-router --moe-router-load-balancing-type sinkhorn": "takes neither --fix-router",
    "--n-shared-experts 1 --fix-router": "--n-shared-experts, --fix-router would have no effect",
    SPEC: "The DeepSeek spec needs --multi-latent-attention",
    "--spec mindspeed_llm.tasks.models.spec.other layer_spec": "the adapter has only",
    f"{MOE} --moe-router-load-balancing-type softmax_topk aux_loss": "is a whole router",
    f"{MOE} --moe-comm-aux-loss-coeff 0.1": f"needs --num-experts, {GROUPS} and {KEPT}",
    f"{MOE} {GROUPS} 3 {KEPT} 1 --moe-device-level-aux-loss-coeff -1": "must be above 0",
    f"{MOE} {GROUPS} 3 {KEPT} 1 --moe-router-group-score-topk 3": "exceeds a group's experts",
    f"{MOE} --moe-latent-size 4 --moe-shared-expert-overlap": "does not read the latent",
    f"{MOE} --num-zero-experts 2": "needs --spec mindspeed_adapter.models.longcat",
    LONGCAT: "needs --multi-latent-attention and --num-experts",
    f"{LONGCAT} {MLA} {MOE} --num-zero-experts -1": "must be 0 or more",
    f"{LONGCAT} {MLA} {MOE} --first-k-dense-replace 1": "take no --moe-layer-freq",
    f"{LONGCAT} {MLA} {MOE} --mtp-num-layers 1": "take no --mtp-num-layers",
    "--enable-mla-scale-kv-lora": "Add --multi-latent-attention",
    MINIMAX: "needs --qk-layernorm and RMSNorm",
    f"{MINIMAX} {MLA}": "has no MLA",
    "--post-mlp-layernorm": "Give both, and no --spec",
    "--long-factor 1,2": "--long-factor would have no effect",
    "--rope-scaling-type longrope --long-factor 1": "LongRoPE needs --original-max-position",
    f"{LONGROPE} --long-mscale 2": "both or neither of --long-mscale",
    f"{LONGROPE} --short-factor 0": "must be above 0",
    f"{LONGROPE} --rope-scaling-factor 2": "LongRoPE does not read --rope-scaling-factor",
    f"{LONGROPE} --window-size 3,0 --window-rotary-base 9": "LongRoPE scales every layer",
    "--window-rotary-base 9": "--window-rotary-base needs --window-size",
    "--enable-mg2hf-convert --save x --no-rope-freq 2": "could not export: No supported arch",
    "--dynamic-factor 0.5": "It must be at least 1",
    f"{MLA} --qk-l2-norm": "MLA has no L2 norm",
    f"{MLA} --add-qkv-bias": "MLA's projections have no bias",
    f"{MLA} --rope-type rope --rotary-seq-len-interpolation-factor 2": "MLA does not read",
    f"{MLA} --q-lora-rank 0": "--q-lora-rank is 0",
    f"{MLA} --qk-pos-emb-head-dim 7": "must be even",
    f"{MLA} --rotary-percent 0.5": "Remove --rotary-percent",
    f"{MLA} --use-rope-scaling": "MLA has no Llama 3 RoPE scaling",
    f"{MLA} --cache-mla-latents": "needs FlashMLA",
    f"{MLA} {YARN} --rope-type rope": "--rope-type rope switches YaRN off",
    f"{MLA} {YARN} --rope-scaling-factor 2 --rotary-scaling-factor 3": "differ",
    f"{MLA} {YARN} --rope-scaling-factor 0": "YaRN's factor is 0",
    f"{MLA} {YARN} --beta-fast 1 --beta-slow 2": "--beta-fast must be at least --beta-slow",
    f"{MLA} {YARN} {ORIGINAL} 0": f"{ORIGINAL} is 0",
    f"{MLA} {YARN} --low-freq-factor 2": "--low-freq-factor would have no effect",
    f"{YARN} --use-rope-scaling": "not YaRN",
    f"{YARN} --position-embedding-type none": "needs --position-embedding-type rope",
    f"{YARN} {ORIGINAL} 32": "YaRN's factor is 0.5",
    "--beta-fast 8 --rope-scaling-mscale 2": "--beta-fast, --rope-scaling-mscale would have no",
}


def configure(parser, flags):
    """Validate as the first of two ranks does, and return the model's config."""
    from megatron.training.argument_utils import core_transformer_config_from_args
    from megatron.training.arguments import validate_args

    args = parser.parse_args([*COMMON, *flags.split()], Namespace(rank=0, world_size=2))
    return core_transformer_config_from_args(validate_args(args))


def refuse_each():
    parser, messages = add_megatron_arguments(ArgumentParser()), {}
    for flags in CAUSES:
        try:
            configure(parser, flags)
        except AdapterError as error:
            messages[flags] = str(error)
    return messages


@pytest.fixture(scope="module")
def messages():
    return run_ranks(1, refuse_each).results[0]


@pytest.mark.parametrize("flags", CAUSES)
def test_the_cause_is_named(messages, flags):
    assert CAUSES[flags] in messages[flags]


def test_every_rank_ends_with_the_cause():
    flags = next(iter(CAUSES))
    for ((status, message),) in run_ranks(2, try_each, COMMON, [flags.split()]).results:
        assert status == 1 and CAUSES[flags] in message and "Traceback" not in message


def test_python_callers_are_refused_too():
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    with pytest.raises(AdapterError, match="needs an MLATransformerConfig"):
        TransformerConfig(**sizes, multi_latent_attention=True)
    with pytest.raises(AdapterError, match="Remove rope_scaling_type"):
        MLATransformerConfig(**sizes, rope_scaling_type="yarn")
    with pytest.raises(AdapterError, match=f"{GROUPS} 3 does not divide"):
        TransformerConfig(**sizes, num_moe_experts=4, moe_router_num_groups=3)


MEANINGS = {
    f"{MOE} --num-layers 7 --first-k-dense-replace 3 --moe-layer-freq 2": {
        "moe_layer_freq": [0, 0, 0, 0, 1, 0, 1]
    },
    f"{MOE} --num-layers 3 --first-k-dense-replace 1 --moe-layer-freq [1,0,1]": {
        "moe_layer_freq": [0, 0, 1]
    },
    f"{MOE} --first-k-dense-replace 0 --n-shared-experts 0": {
        "moe_layer_freq": 1,
        "moe_shared_expert_intermediate_size": None,
    },
    f"{MOE} --n-shared-experts 3 --seq-aux --moe-aux-loss-coeff 1": {
        "moe_shared_expert_intermediate_size": 24,
        "moe_router_load_balancing_type": "seq_aux_loss",
    },
    f"{MOE} --seq-aux": {"moe_aux_loss_coeff": 0},
    "--norm-topk-prob": {"num_moe_experts": None},
    f"{MLA} {SPEC} --position-embedding-type yarn --yarn-beta-fast 7 --rotary-scaling-factor 3": {
        "beta_fast": 7,
        "beta_slow": 1,
        "original_max_position_embeddings": 4096,
        "rotary_scaling_factor": 3,
    },
    f"{YARN} --rope-scaling-factor 3 {ORIGINAL} 4 --use-rotary-position-embeddings": {
        "yarn_rotary_scaling_factor": 4,
        "yarn_original_max_position_embeddings": 4,
    },
}


def read_each(folder):
    sys.path.insert(0, str(folder))
    parser, found = add_megatron_arguments(ArgumentParser()), {}
    for flags, wanted in MEANINGS.items():
        config = configure(parser, flags)
        found[flags] = {name: getattr(config, name) for name in wanted}
    return found, "mindspeed_llm" in sys.modules


def test_flags_become_upstreams_and_an_installed_mindspeed_llm_is_not_imported(tmp_path):
    (tmp_path / "mindspeed_llm").mkdir()
    (tmp_path / "mindspeed_llm/__init__.py").write_text("raise SystemExit('It patches Megatron.')")
    outcome = run_ranks(1, read_each, tmp_path)
    assert outcome.results == [(MEANINGS, False)]
    for notice in ("YaRN's factor is 4, not 3", "--seq-aux adds no loss", "nothing to normalise"):
        assert outcome.log.count(notice) == 1


@pytest.mark.parametrize("module", mindspeed_specs().values())
def test_every_alias_names_a_spec(module):
    assert __import__(module, fromlist=["layer_spec"]).layer_spec
