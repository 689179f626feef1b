"""The layers, built from Python with no global arguments."""

import pytest
import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.training import global_vars

from benchmarks.storage import StorageTracker
from mindspeed_adapter.layers.layer_spec import per_layer_spec
from mindspeed_adapter.layers.provider import transformer_layer
from mindspeed_adapter.specs.llama_spec import layer_spec
from tests.support import llama, parity
from tests.support.ranks import run_ranks

SIZES = {
    "num_layers": llama.LAYERS,
    "hidden_size": llama.HIDDEN,
    "ffn_hidden_size": llama.MLP,
    "num_attention_heads": llama.HEADS,
    "num_query_groups": llama.GROUPS,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-6,
    "activation_func": F.silu,
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "hidden_dropout": 0,
    "attention_dropout": 0,
}
UNFUSED = dict.fromkeys(
    ["use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb", "use_flash_attn"], False
)


def start(*sizes):
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(*sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def build(spec=layer_spec, model=None, **options):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings = {"position_embedding_type": "rope", "rotary_base": 500} | (model or {})
    return GPTModel(TransformerConfig(**SIZES | options), spec, llama.VOCAB, 128, **settings)


def loss_of(model, samples):
    batch = torch.utils.data.default_collate(samples)
    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])


def loss_from_core_alone(expected):
    start(2)
    scaling = {"low_freq_factor": 1.5, "high_freq_factor": 6, "rope_original_length": 96}
    arguments = {"rope_scaling": True, "rope_scaling_factor": 5, "parallel_output": False}
    model = build(model=arguments, tensor_model_parallel_size=2, sequence_parallel=True, **scaling)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(parity.local_part(expected.initial[name], parameter))
    assert global_vars._GLOBAL_ARGS is None
    classes = {type(module).__name__ for module in model.modules()}
    return loss_of(model, expected.samples[:4]).detach(), classes


def test_a_script_on_megatron_core_alone_gets_the_same_layers_and_loss():
    expected = llama.reference(scaled=True)
    for loss, classes in run_ranks(2, loss_from_core_alone, expected).results:
        assert {"FlashAttention", "Norm"} <= classes
        torch.testing.assert_close(loss, expected.losses[:4], atol=1e-5, rtol=0)


def numbers_seen():
    start(1, 2, 2)
    seen = []

    def choose(config, number):
        seen.append(number)
        return transformer_layer(config, number)

    layout = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    layout |= {"num_layers": 8, "pipeline_dtype": torch.float32}
    for stage in range(2):
        place = {"vp_stage": stage, "pre_process": False, "post_process": False}
        layers = build(per_layer_spec(choose), place, **layout).decoder.layers
        assert [layer.layer_number for layer in layers] == seen[-2:]
    return seen


def test_a_spec_is_resolved_by_global_layer_number():
    assert run_ranks(2, numbers_seen).results == [[1, 2, 5, 6], [3, 4, 7, 8]]


VARIANTS = {
    "sliding window": {"window_size": (9, 0), "window_attn_skip_freq": 2},
    "interleaved, partial RoPE": {"rotary_interleaved": True, "model": {"rotary_percent": 0.5}},
    "QK norm": {"qk_layernorm": True},
    "biases": {"add_bias_linear": True},
    "zero-centred norm": {"layernorm_zero_centered_gamma": True},
    "clamped SwiGLU": {"later": {"activation_func_clamp_value": 0.05}},
    "GeGLU": {"activation_func": F.gelu},
    "ReLU": {"activation_func": F.relu, "gated_linear_unit": False},
    "softmax scale": {"softmax_scale": 2.0},
    "layer scaling": {"apply_query_key_layer_scaling": True},
    "muP": {"use_mup": True, "mup_base_hidden_size": 16},
}
CHEAP = {"recompute_norm": True, "recompute_activation_function": True, "loss_chunk_size": 32}


def variants_against_unfused():
    start()
    samples, results = parity.make_samples(llama.VOCAB, 40)[:2], {}
    for name, options in VARIANTS.items():
        results[name], later = [], options.pop("later", {})
        for switches in (CHEAP, UNFUSED | {"use_fused_cross_entropy": False}):
            model = build(init_method_std=0.1, **options | switches)
            vars(model.config).update(later)  # Some releases accept it only beside experts.
            # With nothing before it to differentiate, the first norm must still get its gradient.
            model.embedding.requires_grad_(False)
            loss = loss_of(model, samples)
            loss.mean().backward()
            results[name].append([loss.detach(), *(p.grad for p in model.parameters())])
    return results


@pytest.fixture(scope="module")
def variants():
    return run_ranks(1, variants_against_unfused).results[0]


@pytest.mark.parametrize("name", VARIANTS)
def test_fused_and_recomputed_layers_match_megatrons_own(variants, name):
    torch.testing.assert_close(*variants[name], atol=1e-5, rtol=1e-5)


def bytes_kept(cases):
    start()
    kept = []
    for length, options in cases:
        model, samples = build(**options), parity.make_samples(llama.VOCAB, length)[:2]
        with StorageTracker() as tracker:
            loss = loss_of(model, samples).sum()
            kept.append(tracker.live)
            loss.backward()
            model.zero_grad()
        # What was refilled is freed again, though the graph is still alive.
        assert tracker.live < 0.05 * kept[-1]
    return kept


def test_each_memory_flag_saves_what_it_names_and_the_rest_is_linear():
    cases = [(256, {}), *((256, {name: value}) for name, value in CHEAP.items())]
    some = {"recompute_norm_num_layers": 1, "recompute_activation_function_num_layers": 3}
    cases += [(256, CHEAP), (2560, CHEAP), (256, CHEAP | some | {"loss_chunk_size": None})]
    plain, norm, activation, chunked, short, long, few = run_ranks(1, bytes_kept, cases).results[0]
    per_channel = 256 * 2 * 4
    assert plain - norm == llama.LAYERS * 2 * llama.HIDDEN * per_channel
    assert plain - activation == llama.LAYERS * llama.MLP * per_channel
    assert plain - chunked == llama.VOCAB * per_channel
    assert plain - few == (2 * llama.HIDDEN + 3 * llama.MLP) * per_channel
    assert long == pytest.approx(10 * short, rel=0.01)
