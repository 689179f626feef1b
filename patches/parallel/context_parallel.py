"""Context parallelism: its algorithms, its one token layout, and an objective that ignores it."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE, Feature
from mindspeed_adapter.messages import nearest_multiples
from mindspeed_adapter.parallel import algorithms
from mindspeed_adapter.parallel.algorithms import ALGO, ALGORITHMS, CP, DEGREE, MAMBA_ALGO

feature = Feature("context-parallel", retire="The token layout is part of Megatron's config.")

MASK_TYPES = ("causal", "general")
ADAPTIVE = "It schedules an S x S mask, and the adapter builds none."
REFUSED = dict.fromkeys(("adaptive_cp_algo", "hybrid_adaptive_cp_algo"), ADAPTIVE)

feature.flag(
    ALGO,
    "`megatron_cp_algo` (ring, the default), `ulysses_cp_algo`, `hybrid_cp_algo`, "
    "`kvallgather_cp_algo`, or `mamba_cp_algo` (Mamba's default). Transformer Engine's attention "
    "reads only `--cp-comm-type`.",
    config="model",
    choices=list(ALGORITHMS | REFUSED),
)
feature.flag(
    DEGREE, "Under `hybrid_cp_algo`, how many ranks share out the heads.", config="model", type=int
)
feature.flag(
    "--cp-comm-type",
    "`p2p`, `a2a`, `a2a+p2p` and `all_gather` are those four algorithms, for all layers or each.",
    status="alias",
)
feature.switch(
    "--use-cp-send-recv-overlap",
    "Keys, values and their gradients are sent while the previous block's attention runs.",
    config="model",
)
feature.flag(
    "--attention-mask-type",
    "How CP ranks share a sequence: `causal` (the default) in the zigzag that evens out causal "
    "work, and `general` in one slice each. The mask, and so the result, is the same.",
    config="model",
    choices=MASK_TYPES,
)
feature.flag(
    "--cp-attention-mask-type",
    "`--attention-mask-type`.",
    status="alias",
    dest="attention_mask_type",
    choices=MASK_TYPES,
)
feature.flag(
    "--cp-window-size",
    "It routes the same keys round two rings. Here there is one.",
    status="no-effect",
    type=int,
)


@feature.check
def check_length(args: Namespace) -> Iterator[str]:
    cp, tp = args.context_parallel_size, args.tensor_model_parallel_size
    step = cp * math.lcm(2, tp if args.sequence_parallel else 1)
    if cp > 1 and step > 0 and args.seq_length and args.seq_length % step:
        parts = f"2 x {cp} chunks" + (f" and {cp} x {tp} slices" if step > 2 * cp else "")
        yield (
            f"--seq-length {args.seq_length} does not divide into the {parts} that {CP} {cp} "
            f"needs. Use {nearest_multiples(args.seq_length, step)}."
        )


@feature.check_config
def check_algorithm(config: Any) -> Iterator[str]:
    algo, given = config.context_parallel_algo, config.cp_comm_type
    if algo is not None and algo not in ALGORITHMS | REFUSED:
        yield f"{ALGO} {algo} is unknown. Use {', '.join(sorted(ALGORITHMS.keys() - REFUSED))}."
        return
    if config.context_parallel_size < 2:
        return
    if algo in REFUSED:
        yield f"{ALGO} {algo} is not supported. {REFUSED[algo]} Use megatron_cp_algo."
        return
    types = set(given) if isinstance(given, list) else {given}
    kinds = {algorithms.comm_type(config, each) for each in types}
    # Upstream's default is `p2p`, so that one may not have been asked for.
    if algo and {str(each).replace("allg", "all_g") for each in types - {None, "p2p"}} - kinds:
        yield f"{ALGO} {algo} and --cp-comm-type {given} disagree. Pass only one."
    if config.ulysses_degree_in_cp is not None and "a2a+p2p" not in kinds:
        yield f"{DEGREE} would have no effect. Add {ALGO} hybrid_cp_algo, or remove it."
    for kind in sorted(kinds):
        if kind not in ALGORITHMS.values():
            yield f"--cp-comm-type {kind} is unknown. Use p2p, a2a, a2a+p2p or all_gather."
        elif not (algo == MAMBA_ALGO and config.is_hybrid_model):  # It may have no attention.
            yield from algorithms.check_degree(config, algorithms.ulysses_degree(config, kind))


@feature.check_config
def check_mask_type(config: Any) -> Iterator[str]:
    if config.attention_mask_type not in (None, *MASK_TYPES):
        yield f"--attention-mask-type is {config.attention_mask_type}. Use causal or general."
    is_sliced = config.attention_mask_type == "general" and config.context_parallel_size > 1
    if is_sliced and config.transformer_impl != "local" and not WITHOUT_TE.holds():
        yield "Transformer Engine's attention needs the zigzag. Use --attention-mask-type causal."


@feature.wrap(
    "megatron.core.models.common.language_module.language_module:LanguageModule.__init__",
    "A model has one token layout, which its config decides.",
)
def decide_layout(original: Callable, config: Any) -> None:
    from mindspeed_adapter.layers.token_layout import choose_layout

    choose_layout(config)
    original()


@feature.wrap(
    "megatron.core.utils:get_batch_on_this_cp_rank",
    "Batches follow the token layout. Upstream needs Transformer Engine to split a packed "
    "sequence.",
)
def split_batch(
    original: Callable,
    batch: dict,
    cp_group: Any,
    use_per_sequence_balancing: bool,
    is_hybrid_cp: bool = False,
    dynamic_cp: bool = False,
    hybrid_cp_group_func: Any = None,
    dynamic_cp_group_func: Any = None,
) -> dict:
    from mindspeed_adapter.layers.token_layout import shard_batch

    if is_hybrid_cp or dynamic_cp or cp_group is None or cp_group.size() == 1:
        return original()
    return shard_batch(batch, cp_group)


@feature.replace(
    "megatron.core.models.common.embeddings.rope_utils:get_pos_emb_on_this_cp_rank",
    "Rotary angles follow the token layout.",
)
def split_freqs(pos_emb: Any, seq_dim: int, cp_group: Any) -> Any:
    from mindspeed_adapter.layers.token_layout import cp_shard

    return cp_shard(pos_emb, seq_dim, cp_group)


@feature.wrap(
    "megatron.core.transformer.multi_token_prediction:roll_tensor",
    "Multi-token prediction's shifts follow the token layout.",
)
def shift_tokens(
    original: Callable,
    tensor: Any,
    shifts: int,
    dims: int,
    cp_group: Any,
    packed_seq_params: Any,
    return_sum: bool = True,
) -> Any:
    from mindspeed_adapter.layers.token_layout import get_cu_seqlens, shift_left

    is_plain = packed_seq_params is None and (cp_group is None or cp_group.size() == 1)
    if tensor is None or is_plain or shifts != -1:
        return original()
    shifted = shift_left(tensor, dims, cp_group, get_cu_seqlens(packed_seq_params))
    return shifted, shifted.sum() if return_sum else None


@feature.wrap(
    "megatron.core.pipeline_parallel.schedules:forward_step_calc_loss",
    "Each shard would divide by its own token count, so uneven masks would change the objective.",
    retire="Megatron counts the tokens of whole sequences.",
)
def weigh_tokens_alike(
    original: Callable, model: Any, loss_func: Any, config: Any, collect_non_loss_data: bool
) -> Any:
    from mindspeed_adapter.layers.objective import over_whole_sequences

    is_shared = config.context_parallel_size > 1 and not config.hybrid_context_parallel
    if is_shared and loss_func is not None and not collect_non_loss_data:
        loss_func = over_whole_sequences(loss_func, model, config)
    return original(loss_func=loss_func)
