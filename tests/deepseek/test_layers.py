"""MLA and the router, built from a config in Python."""

import math
from unittest import mock

import pytest
import torch
from megatron.core import mpu
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.gpt import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.module import Float16Module
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_adapter.specs.deepseek_spec import layer_spec
from tests.support.npu import Arguments, run_on_npu
from tests.support.ranks import run_ranks

EXPERTS, TOP_K = 5, 3
SIZES = {
    "num_layers": 2,
    "hidden_size": 16,
    "ffn_hidden_size": 24,
    "num_attention_heads": 2,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_head_dim": 6,
    "qk_pos_emb_head_dim": 4,
    "v_head_dim": 8,
    "qk_layernorm": True,
    "add_bias_linear": False,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "init_method_std": 0.3,
}
MOE = {"num_moe_experts": EXPERTS, "moe_router_topk": TOP_K, "moe_ffn_hidden_size": 8}
BIASED = MOE | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def build(**options):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl")
        mpu.initialize_model_parallel()
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = MLATransformerConfig(**SIZES | options)
    return GPTModel(config, layer_spec, 32, 64, position_embedding_type="rope")


def router_of(model):
    return model.decoder.layers[0].mlp.router


def logits_of(model, tokens, **options):
    return model(tokens, torch.arange(tokens.shape[1]).expand_as(tokens), None, **options)


def kimis_scales():
    scaling = {"rotary_scaling_factor": 32, "mscale": 1.0, "mscale_all_dim": 1.0}
    first, second = build(qk_head_dim=128, qk_pos_emb_head_dim=64, **scaling).decoder.layers
    assert first.self_attention.core_attention.scale == pytest.approx(0.13086, abs=1e-5)
    assert first.self_attention.rotary_pos_emb(8)[1] == 1
    assert first.self_attention.rotary_pos_emb is second.self_attention.rotary_pos_emb


def decoding_with_a_cache():
    model, tokens = build().eval(), torch.randint(32, (2, 9))
    context = StaticInferenceContext(2, 9)
    context.config.materialize_only_last_token_logits = False
    parts = []
    with torch.no_grad():
        for part in tokens.split([6, 1, 1, 1], 1):
            options = {"inference_context": context, "runtime_gather_output": True}
            parts.append(logits_of(model, part, **options))
            context.sequence_len_offset += part.shape[1]
        torch.testing.assert_close(torch.cat(parts, 1), logits_of(model, tokens))


def packed_documents():
    model = build(recompute_granularity="selective", recompute_modules=["mla_up_proj"])
    tokens, ends = torch.randint(32, (1, 12)), torch.tensor([0, 5, 12], dtype=torch.int32)
    pack = PackedSeqParams("thd", ends, ends, max_seqlen_q=7, max_seqlen_kv=7)
    apart = torch.cat([logits_of(model, part) for part in tokens.split([5, 7], 1)], 1)
    results = [
        (out, torch.autograd.grad(out.square().mean(), list(model.parameters())))
        for out in (logits_of(model, tokens, packed_seq_params=pack), apart)
    ]
    torch.testing.assert_close(*results)


def kept_bytes(**options):
    saved = []
    model = build(**options)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        logits_of(model, torch.randint(32, (2, 9)))
    return sum({x.untyped_storage()._cdata: x.untyped_storage().nbytes() for x in saved}.values())


def recomputation_frees_what_it_names():
    plain, per_channel = kept_bytes(mla_fa_without_pad=True), 2 * 18 * 4  # Layers, tokens, bytes.
    norms = kept_bytes(mla_fa_without_pad=True, recompute_norm=True)
    assert plain - norms == per_channel * (2 * 16 + 12 + 10)
    selective = {"recompute_granularity": "selective", "recompute_modules": ["mla_up_proj"]}
    heads = kept_bytes(mla_fa_without_pad=True, **selective)
    assert plain - heads == per_channel * 2 * (10 + 10 + 8)
    assert kept_bytes(mla_fa_without_pad=True, recompute_mla_up_proj=True) == heads
    assert kept_bytes(mla_fa_without_pad=True, mla_mm_split=True) == plain
    split = {"mla_mm_split": True, "recompute_mla_up_proj": True}
    assert kept_bytes(mla_fa_without_pad=True, **split) == heads

    whole = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    for level in ("level0", "level1"):
        assert kept_bytes(**MOE, moe_zero_memory=level) == kept_bytes(**MOE, **whole)
    assert kept_bytes(**MOE, **whole) < kept_bytes(**MOE)


def split_up_projections():
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten.mm:
                shapes.append(tuple(args[1].shape))
            return func(*args, **kwargs or {})

    tokens, x = torch.randint(32, (2, 9)), torch.randn(9, 2, 16)
    # After the down-projections: [latent, 2 heads x channels].
    wanted = {False: [(12, 20), (10, 28)], True: [(12, 12), (12, 8), (10, 12), (10, 16)]}
    for is_split, products in wanted.items():
        attention, shapes = build(mla_mm_split=is_split).decoder.layers[0].self_attention, []
        with Products():
            attention.get_query_key_value_tensors(x)
        assert shapes[-len(products) :] == products
    for q_rank in (12, None):
        found = []
        for is_split in (False, True):
            model = build(mla_mm_split=is_split, q_lora_rank=q_rank, recompute_norm=True)
            (out := logits_of(model, tokens)).square().mean().backward()
            found.append((out, {name: each.grad for name, each in model.named_parameters()}))
        torch.testing.assert_close(*found)


def gating_and_scores_in_fp32():
    """Logits of 256, 257 and so on, which bf16 cannot tell apart; then scores that it cannot."""
    half = MOE | {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_pre_softmax": True}
    x = torch.zeros(1, 1, 16, dtype=torch.bfloat16)
    x[..., :2] = 1
    for dtype, distinct in ((None, 1), ("fp32", EXPERTS)):
        router = router_of(build(**half, moe_router_dtype=dtype))
        router.weight.data[:, 0], router.weight.data[:, 1] = 256, torch.arange(EXPERTS) / 8
        assert len(router.gating(x).unique()) == distinct
    logits = (torch.tensor([0, 4, 1, 3, 2]) / 4096).bfloat16().view(1, 1, -1)
    assert router.routing(logits)[1].tolist() == [[False, True, False, True, True]]


def prediction_losses_keep_one_copy_of_their_logits():
    from megatron.core.models.gpt.gpt_layer_specs import (
        get_gpt_decoder_block_spec,
        get_gpt_mtp_block_spec,
    )

    config = build(bf16=True, params_dtype=torch.bfloat16, mtp_num_layers=2).config
    depths = get_gpt_mtp_block_spec(config, get_gpt_decoder_block_spec(config, False), False)
    model = GPTModel(
        config, layer_spec, 34, 64, position_embedding_type="rope", mtp_block_spec=depths
    )
    tokens, saved = torch.randint(32, (2, 9)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        logits_of(model.bfloat16(), tokens, labels=tokens, loss_mask=torch.ones(2, 9))
    assert [x.dtype for x in saved if x.numel() == 18 * 34] == [torch.bfloat16] * 3


def transformer_engines_keys():
    state = build(**BIASED, moe_layer_freq=[0, 1]).sharded_state_dict()
    keys = {x.key for x in state.values()}
    attention = {
        "linear_q_down_proj.weight",
        "linear_q_up_proj.weight",
        "linear_q_up_proj.layer_norm_weight",
        "linear_kv_down_proj.weight",
        "linear_kv_up_proj.weight",
        "linear_kv_up_proj.layer_norm_weight",
        "linear_proj.weight",
    }
    common = {"input_layernorm.weight", *(f"self_attention.{name}" for name in attention)}
    dense = {"mlp.linear_fc1.layer_norm_weight", "mlp.linear_fc1.weight", "mlp.linear_fc2.weight"}
    sparse = {"pre_mlp_layernorm.weight", "mlp.router.weight", "mlp.router.expert_bias"}
    sparse |= {f"mlp.experts.experts.linear_fc{n}.weight" for n in (1, 2)}
    for number, own in enumerate((dense, sparse)):
        prefix = f"decoder.layers.{number}."
        found = {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
        assert {key for key in found if "_extra_state" not in key} == common | own
        assert "self_attention.linear_kv_down_proj._extra_state" in found


def fixed_routing():
    router = router_of(build(**BIASED, fix_router=True, moe_router_topk_scaling_factor=2.0))
    router.expert_bias.normal_(std=0.2)
    x, weighing = torch.randn(7, 2, 16), torch.randn(14, EXPERTS)
    scores = (x.flatten(0, 1) @ router.weight.T).sigmoid()
    best = scores.gather(1, (scores + router.expert_bias).topk(TOP_K).indices)
    wanted = torch.zeros(14, EXPERTS)
    for token in range(14):
        for j in range(TOP_K):
            wanted[token, (token * TOP_K + j) % EXPERTS] = 2 * best[token, j] / best[token].sum()
    weights, chosen = router(x)
    assert torch.equal(chosen, wanted > 0)
    torch.testing.assert_close(weights, wanted)
    grads = [torch.autograd.grad((w * weighing).sum(), router.weight) for w in (weights, wanted)]
    torch.testing.assert_close(*grads)
    with torch.no_grad():  # As the first pass of a recomputed layer runs.
        assert torch.equal(router(x)[0], weights)


def normalised_weights():
    x = torch.randn(7, 2, 16)
    for options in ({"moe_router_pre_softmax": True}, BIASED | {"moe_router_topk": 1}):
        options = MOE | options | {"moe_router_topk_scaling_factor": 3.0}
        plain = router_of(build(**options))(x)[0]
        normalised = router_of(build(**options, norm_topk_prob=True))(x)[0]
        assert (plain.sum(1) < 3).all()
        torch.testing.assert_close(normalised, 3 * plain / plain.sum(1, keepdim=True))


def counts_and_bias_under_bf16():
    model = build(**BIASED, bf16=True, params_dtype=torch.bfloat16)
    router = router_of(model)
    router.expert_bias.fill_(math.pi)
    Float16Module(model.config, model)
    router.local_tokens_per_expert += torch.tensor([40840, 40960, 0, 0, 0])
    assert router.local_tokens_per_expert[:2].tolist() == [40840, 40960]
    assert torch.equal(router.state_dict()["expert_bias"], torch.full((EXPERTS,), math.pi))


def tokens_count_once_under_recomputation():
    full = {"recompute_method": "uniform", "recompute_num_layers": 1}
    for options in (
        {"recompute_granularity": "full", **full},
        {"recompute_granularity": "selective", "recompute_modules": ["moe", "layernorm"]},
    ):
        model = build(**BIASED, **options, recompute_norm=True)
        logits_of(model, torch.randint(32, (2, 9))).sum().backward()
        assert router_of(model).local_tokens_per_expert.sum() == 18 * TOP_K


def the_router_never_waits_for_the_device():
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            assert not tags & set(function.tags), function
            return function(*args, **kwargs or {})

    options = {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.1}
    options |= {"moe_router_num_groups": 5, "moe_router_group_topk": 3, "fix_router": True}
    router, x = router_of(build(**BIASED, **options)), torch.randn(7, 2, 16)
    reads = dict.fromkeys(("tolist", "cpu", "numpy"), mock.Mock(side_effect=AssertionError))
    with Refuse(), mock.patch.multiple(torch.Tensor, **reads):
        router(x)[0].square().sum().backward()
    assert router.weight.grad.any()


def logits_and_gradients(weights=None, **options):
    """On either platform, with the weights."""
    model = build(**options).cuda()
    parameters = list(model.parameters())
    for parameter, values in zip(parameters, weights or (), strict=False):
        parameter.data.copy_(values)
    out = logits_of(model, (torch.arange(18).view(2, 9) * 7 % 32).cuda())
    return (out, torch.autograd.grad(out.square().mean(), parameters)), parameters


def through_the_kernel(weights):
    with Arguments(torch.ops.npu.npu_fusion_attention) as spy:
        found, _ = logits_and_gradients(weights)
    return found, [
        [call[x].shape[-1] // 2 for x in ("query", "key", "value")] for call in spy.calls
    ]


def test_the_npu_kernel_sees_no_padding():
    ((portable, weights),) = run_ranks(1, logits_and_gradients).results
    ((found, widths),) = run_on_npu(1, through_the_kernel, weights).results
    torch.testing.assert_close(found, portable)
    assert widths == [[10, 10, 8]] * 2


@pytest.mark.parametrize(
    "check",
    [
        kimis_scales,
        decoding_with_a_cache,
        packed_documents,
        recomputation_frees_what_it_names,
        split_up_projections,
        gating_and_scores_in_fp32,
        prediction_losses_keep_one_copy_of_their_logits,
        transformer_engines_keys,
        fixed_routing,
        normalised_weights,
        counts_and_bias_under_bf16,
        tokens_count_once_under_recomputation,
        the_router_never_waits_for_the_device,
    ],
)
def test_on_one_rank(check):
    run_ranks(1, check)
