"""DeepSeek's sparse attention, and DeepSeek-V4's compressed attention and hyper-connections."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature, add_choices
from mindspeed_adapter.indexers import INDEXED_RATIO, index_pattern
from mindspeed_adapter.messages import dest_of, flag_of, log_rank_0
from mindspeed_adapter.models import spellings
from mindspeed_adapter.models.config import OPTIONS

feature = Feature("sparse-attention", retire="Megatron has local layers of these kinds.")

SPEC = ["mindspeed_adapter.specs.deepseek_spec", "layer_spec"]
V4_SPEC = "mindspeed_llm.tasks.models.spec.deepseek4_spec"
# MindSpeed-LLM's flags, and the ends of Megatron's names for them.
SYNONYMS = {
    "--index-topk": "topk",
    "--index-n-heads": "n_heads",
    "--index-head-dim": "head_dim",
    "--index-topk-freq": "topk_freq",
    "--index-skip-topk-offset": "skip_topk_offset",
    "--indexer-loss-coeff": "loss_coeff",
    "--apply-rope-no-in-complex": "rope_interleaved",
}
READ = {f"dsa_indexer_{name}" for name in (*SYNONYMS.values(), "use_sparse_loss")}
SIZES = [f"dsa_indexer_{name}" for name in ("topk", "n_heads", "head_dim")]
# Notices and not errors, since MindSpeed-LLM's scripts pass some of them.
IDLE = ["--recompute-mla-up-proj", "--mla-fa-without-pad"]
IDLE_IN_V4 = [*OPTIONS["mscale"].spellings, *OPTIONS["mscale_all_dim"].spellings, "--mla-mm-split"]
IDLE_IN_V4 += ["--latent-norm-epsilon", "--kv-lora-rank", "--v-head-dim"]
V4_SIZES = {
    "sliding_window_size": "Tokens in each query's window, itself among them.",
    "o_groups": "Groups of heads in the output projection. TP must divide it.",
    "o_lora_rank": "The width of each group's output.",
    "hc_mult": "Residual streams.",
    "hc_sinkhorn_iters": "Rounds that make the streams' mixing matrix doubly stochastic.",
    "hc_eps": "Added to the streams' weights and to their sums.",
    "compress_rope_theta": "The rotary base of layers that compress.",
    "n_hash_layers": "The first layers choose their experts by token id.",
}

feature.toggle(
    "--enable-dsa-indexer",
    "MLA sees only the keys that an indexer chooses, as in DeepSeek-V3.2 and GLM-5.",
    config="model",
)
for _flag, _name in SYNONYMS.items():
    _dest = f"dsa_indexer_{_name}"
    _parsing: dict[str, Any] = {"type": float if _name == "loss_coeff" else int}
    _parsing = {"action": "store_true"} if _name == "rope_interleaved" else _parsing
    feature.flag(_flag, f"`{flag_of(_dest)}`.", status="alias", dest=_dest, **_parsing)
feature.defaults |= {name: OPTIONS[name].default for name in SIZES}
feature.defaults["dsa_indexer_skip_topk_offset"] = 2
feature.flag(
    "--dsa-indexer-loss-coeff",
    "Weighs the indexer's loss, which is over the chosen keys. It is 1 in a launch that does not "
    "say. With 0, as in RL, the indexer is frozen.",
)
feature.flag(
    "--index-topk-pattern",
    "A letter for each layer: `F` has an indexer, and `S` takes the last choice.",
    config="model",
    type=str,
)
feature.toggle(
    "--kv-compress", "DeepSeek-V4's layers. `--qk-head-dim` is the whole head.", config="model"
)
feature.toggle("--enable-mhc", "Hyper-connections, which go with `--kv-compress`.", config="model")
feature.flag(
    "--compress-ratios",
    f"Tokens in a block, for each layer. 0 has none, and {INDEXED_RATIO} has an indexer.",
    config="model",
    type=int,
    nargs="+",
)
for _name, _note in V4_SIZES.items():
    _value = OPTIONS[_name].default
    feature.flag(flag_of(_name), _note, config="model", type=type(_value), default=_value)
feature.flag(
    "--rope-factor",
    "YaRN's factor under `--kv-compress`. As in MindSpeed-LLM, it overrides `--rope-scaling-*`, "
    "and there is no `mscale`.",
    status="alias",
    dest="compress_rope_factor",
    type=float,
)
feature.flag("--original-seq-len", "YaRN's original length, likewise.", status="alias", type=int)
feature.flag(
    "--swiglu-limit",
    "`--activation-func-clamp-value`.",
    status="alias",
    dest="activation_func_clamp_value",
    type=float,
)
feature.flag(
    "--mtp-spec",
    "Prediction layers follow the model. Only MindSpeed-LLM's `deepseek4_spec` is accepted.",
    status="no-effect",
    nargs="+",
)
feature.flag("--max-batch-size", "It sizes a cache for inference.", status="no-effect", type=int)
for _note, _flags in {
    "An operator uses its kernel whenever the sizes are within the kernel's limits.": """
        --use-sparse-flash-attn --use-fused-lightning-indexer --use-fused-lightning-indexer-loss""",
    "Hyper-connections have one implementation.": "--use-fused-mhc --use-triton-mhc",
    "Sparse attention is always absorbed, and dense MLA never.": "--enable-mla-absorb",
    "It skips an orthogonal rotation, which changes no score.": "--no-use-sparse-c8-indexer",
    "MindSpeed-LLM does not read it either.": "--index-share-for-mtp-iteration",
    "A norm's weight has the model's dtype and an fp32 main param.": "--init-norm-weight-in-fp32",
}.items():
    for _flag in _flags.split():
        # An attribute of its own, since Megatron reads one of these names.
        feature.toggle(_flag, _note, status="no-effect", dest=f"idle_{dest_of(_flag)}")


@feature.wrap(
    "megatron.training.arguments:_add_network_size_args", "Parse MindSpeed-LLM's `deepseek4`."
)
def parse_deepseek4(original: Callable, parser: ArgumentParser) -> ArgumentParser:
    return add_choices(original(parser=parser), "--position-embedding-type", "deepseek4")


@feature.translate
def translate_sparse(args: Namespace) -> None:
    spellings.translate_sparse(args)
    if args.enable_dsa_indexer or args.kv_compress:
        args.spec = args.spec or SPEC
    if args.enable_dsa_indexer and args.dsa_indexer_loss_coeff is None:
        is_rl = getattr(args, "rollout_batch_size", None)
        args.dsa_indexer_loss_coeff = float(not (is_rl or args.lora_target_modules))
    if args.kv_compress and args.pipeline_model_parallel_size > 1:
        args.variable_seq_lengths = True  # Stages then tell each other the streams' width.


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    typed = getattr(args, "typed_flags", ())
    of_v4 = {*map(flag_of, V4_SIZES), "--compress-ratios", "--rope-factor", "--original-seq-len"}
    of_indexer = {*SYNONYMS, "--index-topk-pattern"}
    for switch, flags in (("kv_compress", of_v4), ("enable_dsa_indexer", of_indexer)):
        if not getattr(args, switch) and (idle := sorted(flags.intersection(typed))):
            yield f"{', '.join(idle)} would have no effect. Add {flag_of(switch)}."
    if args.position_embedding_type == "deepseek4":
        yield "--position-embedding-type deepseek4 needs --kv-compress. Add it."
    if args.mtp_spec and (args.mtp_spec[0] != V4_SPEC or not args.kv_compress):
        yield "Prediction layers follow the model's spec. Remove --mtp-spec."
    if args.enable_dsa_indexer or args.kv_compress:
        if unread := sorted({x for x in typed if "-dsa-" in x[:9]} - {*map(flag_of, READ)}):
            yield f"The adapter's indexer does not follow {', '.join(unread)}. Remove it."
        if args.spec[0].partition(".")[0] in ("local", "megatron"):
            yield "Megatron's own specs have no sparse attention here. Remove --spec."
        unused = {*IDLE, *IDLE_IN_V4 * args.kv_compress}.intersection(typed)
        if unused := unused | {"core_attn", "mla_up_proj"}.intersection(
            args.recompute_modules or ()
        ):
            log_rank_0(f"this model's attention does not read {', '.join(sorted(unused))}.")
        if args.dsa_indexer_loss_coeff and args.lora_target_modules:
            log_rank_0("LoRA freezes the indexer, so --indexer-loss-coeff adds no loss.")


@feature.check_config
def check_sparse(config: Any) -> Iterator[str]:
    if config.enable_mhc != config.kv_compress:
        yield "--kv-compress and --enable-mhc go together. Pass both."
    if not (config.enable_dsa_indexer or config.kv_compress):
        return
    if not (config.multi_latent_attention and getattr(config, "q_lora_rank", None)):
        yield "Sparse attention needs --multi-latent-attention and --q-lora-rank. Add them."
        return
    lacks = {
        "--attention-dropout 0": config.attention_dropout,
        "--qk-layernorm": not config.qk_layernorm,
        "--disable-bias-linear": config.add_bias_linear,
        "flash attention": not config.use_flash_attn,
        "causal attention": config.attention_mask_type == "general",
        "no --window-size": config.window_size,
        "no --softmax-type": config.softmax_type != "vanilla",
        "no --attn-logit-softcapping": config.attn_logit_softcapping,
        "no --attention-output-gate": config.attention_output_gate,
        "--num-experts, or --indexer-loss-coeff 0": config.dsa_indexer_loss_coeff
        and not config.num_moe_experts,
        "an --indexer-loss-coeff of 0 or more": (config.dsa_indexer_loss_coeff or 0) < 0,
        "an --index-head-dim of at least --qk-pos-emb-head-dim": (
            config.dsa_indexer_head_dim < config.qk_pos_emb_head_dim
        ),
    }
    lacks |= {f"{flag_of(x)} of at least 1": getattr(config, x) < 1 for x in SIZES}
    if config.kv_compress:
        lacks |= _lacks_of_v4(config)
    pattern = index_pattern(config)
    is_bad = len(pattern) != config.num_layers or set(pattern) - {"F", "S"} or pattern[0] != "F"
    lacks["an F or an S for each layer in --index-topk-pattern, F first"] = is_bad
    lacks["an --index-topk-freq of at least 1"] = config.dsa_indexer_topk_freq < 1
    if needs := [need for need, is_lacking in lacks.items() if is_lacking]:
        yield f"Sparse attention needs {'; '.join(needs)}."


def _lacks_of_v4(config: Any) -> dict[str, Any]:
    ratios, groups = config.compress_ratios or [], config.o_groups
    if low := [name for name in V4_SIZES if getattr(config, name) <= -(name == "n_hash_layers")]:
        return {f"a positive {flag_of(name)}": True for name in low}
    return {
        f"--compress-ratios of 0 or more for {config.num_layers} layers": (
            len(ratios) != config.num_layers or min(ratios) < 0
        ),
        f"--enable-dsa-indexer for the ratio {INDEXED_RATIO}": INDEXED_RATIO in ratios
        and not config.enable_dsa_indexer,
        "an indexer in each layer that chooses": "S" in index_pattern(config),
        "--o-groups that divide the heads": config.num_attention_heads % groups,
        f"a --tensor-model-parallel-size that divides --o-groups {groups}": (
            groups % config.tensor_model_parallel_size
        ),
        "a --qk-head-dim that holds --qk-pos-emb-head-dim": (
            config.qk_head_dim < config.qk_pos_emb_head_dim
        ),
        "experts in every layer": not config.num_moe_experts or config.moe_layer_freq != 1,
        "variable_seq_lengths in a pipeline": config.pipeline_model_parallel_size > 1
        and not config.variable_seq_lengths,
        "no --fp32-residual-connection": config.fp32_residual_connection,
        "no --mlp-chunks-for-training": config.mlp_chunks_for_training > 1,
    }


@feature.wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel.__init__",
    "Its prediction layers copy the last layer, and its layers share nothing but hidden states.",
)
def complete_sparse_model(original: Callable, self: Any, config: Any, mtp_block_spec: Any) -> None:
    from mindspeed_adapter.layers.provider import transformer_layer
    from mindspeed_adapter.layers.sparse_model import complete

    is_sparse = config.enable_dsa_indexer or config.kv_compress
    if is_sparse or (config.linear_attention_freq and not config.experimental_attention_variant):
        for depth in getattr(mtp_block_spec, "layer_specs", ()):
            depth.submodules.mtp_model_layer = transformer_layer(config, None)
    original()
    if is_sparse:
        complete(self)
