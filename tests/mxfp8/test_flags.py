"""What the FP8 settings do in a launch, and on a framework's config."""

import dataclasses
import runpy
from unittest import mock

import pytest
import torch
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock

from benchmarks.harness import start_megatron
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.frameworks import repatch
from mindspeed_adapter.layers.mxfp8 import recipe_of
from mindspeed_adapter.ops import mxfp8
from tests.mxfp8.test_training import MXFP8, REUSE
from tests.npu.jobs import COMMON, DEEPSEEK, LLAMA, MOE, OFFLOAD, figures
from tests.support.layouts import EP2, OVERLAPS
from tests.support.ranks import run_ranks
from tests.support.training import ROOT, pretrain, run_launcher, try_each, words

SIZES = {"num_layers": 2, "hidden_size": 40, "num_attention_heads": 2, "ffn_hidden_size": 56}
ON = {"fp8": "e4m3", "fp8_recipe": "mxfp8"}
REFUSED = {
    "--fp8-recipe delayed": "--fp8-recipe delayed is not supported",
    "--fp8-recipe tensorwise": "--fp8-recipe tensorwise is not supported",
    "--fp8-recipe blockwise": "--fp8-recipe blockwise is not supported",
    "--fp8-recipe custom --fp8-quantizer-factory a.b": "--fp8-quantizer-factory is not supported",
    "--fp8-param-gather": "use --fp8-reuse-quantized-weight",
    "--reuse-grad-buf-for-mxfp8-param-ag": "use --fp8-reuse-quantized-weight",
    "--fp8-output-proj": "--fp8-output-proj is not supported",
    "--moe-router-padding-for-fp8": "takes any number of tokens",
    "--moe-router-padding-for-quantization": "takes any number of tokens",
    "--first-last-layers-bf16 --num-layers-at-end-in-bf16 -1": "must be 0 or more",
}


def test_a_launch_refuses_the_rest(data_flags):
    common, variations = words(COMMON, data_flags, MXFP8), list(map(words, REFUSED))
    (outcomes,) = run_ranks(1, try_each, common, variations).results
    for (code, message), wanted in zip(outcomes, REFUSED.values(), strict=True):
        assert code and wanted in message


@pytest.mark.parametrize(
    "field",
    [
        "fp8_param",
        "fp8_dot_product_attention",
        "fp8_multi_head_attention",
        "fp8_output_proj",
        "activation_func_fp8_input_store",
        "enable_autocast",
        "quant_recipe",
    ],
)
def test_a_config_refuses_the_rest(field):
    with pytest.raises(AdapterError, match=field.replace("_", ".")):
        TransformerConfig(**SIZES, **ON, **{field: True})


def quantised_weights(config):
    """The names of those that a forward pass quantises, in Transformer Engine's layout."""
    experts = {"num_experts": config.num_moe_experts, "moe_grouped_gemm": config.moe_grouped_gemm}
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**experts)
    model, tokens = GPTModel(config, spec, 32, 8), torch.arange(8)[None]
    with mock.patch.object(mxfp8, "rounded", wraps=mxfp8.rounded) as rounded:
        model(tokens, tokens, None, labels=tokens + 1).mean().backward()
    seen = {id(call.args[0]) for call in rounded.call_args_list}
    linears = {name for name, _ in model.named_parameters() if ".linear_" in name}
    found = {name for name, weight in model.named_parameters() if id(weight) in seen}
    return found, {name for name in linears if ".weight" in name}


def configure_as_frameworks():
    start_megatron()
    for grouped in (False, True):
        moe = SIZES | {"num_moe_experts": 2, "moe_grouped_gemm": grouped, "add_bias_linear": False}
        found, every = quantised_weights(dataclasses.replace(TransformerConfig(**moe, **ON)))
        assert found == every and len(every) == 12

    vars(late := TransformerConfig(**moe)).update(fp8="e4m3")
    with pytest.raises(AdapterError, match="--fp8-recipe delayed"):
        quantised_weights(late)
    late.fp8_recipe = "mxfp8"
    assert quantised_weights(late)[0] == every

    with runpy.run_path(ROOT / "compat/transformer_engine/pytorch.py")["fp8_autocast"](False):
        assert not quantised_weights(late)[0]
    repatch({"use_gmm_fp8": False})
    found = quantised_weights(TransformerConfig(**moe, **ON))[0]
    assert found == {name for name in every if "experts" not in name}


@pytest.mark.releases
def test_a_framework_gets_it_from_the_config():
    run_ranks(1, configure_as_frameworks)


def quantised_layers(model):
    linears = ((name, x) for name, x in model.named_modules() if hasattr(x, "_forward_impl"))
    return {name for name, linear in linears if recipe_of(linear)}


def add_layers_to_a_model():
    start_megatron()
    config, spec = TransformerConfig(**SIZES, **ON), gpt_layer_specs.get_gpt_layer_local_spec()
    before = quantised_layers(model := GPTModel(config, spec, 32, 8))
    options = {"config": config, "init_method": config.init_method, "bias": False}
    model.output_layer = ColumnParallelLinear(40, 1, **options)
    model.decoder.layers[0].mlp.linear_fc1.adapter = ColumnParallelLinear(40, 4, **options)
    assert quantised_layers(model) == before and len(before) == 8


def test_a_frameworks_own_head_and_adapters_are_not_quantised():
    run_ranks(1, add_layers_to_a_model)


def build_blocks_alone():
    start_megatron()
    edges = {"num_layers": 3, "first_last_layers_bf16": True}
    vars(late := TransformerConfig(**SIZES | edges)).update(ON)
    for config in (TransformerConfig(**SIZES | edges, **ON), late):
        found = quantised_layers(
            TransformerBlock(config, gpt_layer_specs.get_gpt_layer_local_spec())
        )
        assert len(found) == 4 and all(name.startswith("layers.1.") for name in found)


@pytest.mark.releases
def test_a_block_in_any_other_model_follows_its_config():
    run_ranks(1, build_blocks_alone)


def leave_absorbed_projections():
    start_megatron()
    spec = gpt_layer_specs.get_gpt_layer_local_spec(multi_latent_attention=True)
    config = MLATransformerConfig(**SIZES, **ON, add_bias_linear=False, rope_type="rope")
    config.mla_proj_use_quantization = False
    assert len(quantised_layers(TransformerBlock(config, spec))) == 2 * 7
    config.experimental_attention_variant = "dsa"
    found = {name.split(".")[-1] for name in quantised_layers(TransformerBlock(config, spec))}
    assert found == {"linear_fc1", "linear_fc2"}


def test_sparse_attention_can_keep_its_projections_unquantised():
    run_ranks(1, leave_absorbed_projections)


def count_weights_quantised(flags):
    with mock.patch.object(mxfp8, "rounded", wraps=mxfp8.rounded) as rounded:
        run_launcher(flags)
    return sum(isinstance(call.args[0], torch.nn.Parameter) for call in rounded.call_args_list)


def test_reuse_quantises_once_a_step_and_changes_no_result(data_flags):
    """Two steps of two micro-batches, through eight weights in two directions."""
    flags = words(COMMON, data_flags, LLAMA, MXFP8, "--bf16")
    plain, reused = (run_ranks(1, count_weights_quantised, flags + x) for x in ([], [REUSE]))
    assert (plain.results, reused.results) == ([2 * 2 * 8 * 2], [2 * 8 * 2])
    assert figures(plain.log) == figures(reused.log) != {}


def test_reuse_waits_for_weights_that_are_still_being_gathered(data_flags):
    flags = words(COMMON, data_flags, MOE, EP2, OVERLAPS, MXFP8, "--train-iters 4 --lr 3e-2")
    plain, reused = (figures(pretrain(2, flags, "--moe-grouped-gemm", x)) for x in ("", REUSE))
    assert plain == reused != {}


def test_options_without_a_format_are_pointed_out(data_flags):
    log = pretrain(1, COMMON, data_flags, "--fp8-recipe mxfp8 --train-iters 1")
    assert "Nothing is quantised without --fp8-format" in log


def test_it_resumes_exactly_and_bf16_opens_its_checkpoint(data_flags, tmp_path):
    flags = words(COMMON, data_flags, DEEPSEEK, OFFLOAD, "--bf16 --train-iters 3")
    whole = figures(pretrain(1, flags, MXFP8, REUSE, "--save-interval 1 --save", tmp_path))
    resume = words(flags, "--ckpt-step 1 --load", tmp_path)
    resumed, in_bf16 = (figures(pretrain(1, resume, more)) for more in (MXFP8, ""))
    assert resumed == {key: value for key, value in whole.items() if key[0] > 1} != {}
    assert in_bf16 != resumed and in_bf16 == pytest.approx(resumed, rel=0.1)
