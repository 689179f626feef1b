"""Where the order of steps matters, it is written here. The order of imports decides nothing.

A release's steps are not listed: its wrappers lie innermost, and its translators run first.
"""

from collections.abc import Callable

from mindspeed_adapter.patching.patch import Patch

FOLDERS = ("platform", "arguments", "model", "parallel", "optimizer", "checkpoint", "training")
# The wrappers that share a target, outermost first.
WRAPPERS = {
    "init_process_group": "pass_timeout_to_hccl start_platform_backend",
    "parse_args": "note_typed_flags count_real_layers",
    "validate_args": """prepare_data take_model_options drop_gloo_groups translate_and_check
        skip_gpu_generation_checks""",
    "TransformerConfig.__post_init__": """take_repatched_options move_fp8_format
        choose_dispatcher drop_missing_fusions check_config set_fields fold_layout""",
    "OptimizerConfig.__post_init__": "take_repatched_options accept_without_te",
    "OptimizerConfig.validate": "take_repatched_options accept_without_te",
    "OptimizerConfig.finalize_optimizer_config": "take_repatched_options accept_without_te",
    "GPTModel.__init__": """choose_quantized_layers adapt_model read_before_norms
        one_rotary_table scale_frequencies draw_whole_tensors complete_sparse_model
        end_on_the_first_rank""",
    "HybridModel.__init__": """choose_quantized_layers adapt_model draw_whole_tensors
        build_local_stack""",
    "GPTModel._preprocess": "read_cu_seqlens_again slice_padding_mask",
    "GPTDataset.__getitem__": "keep_pad_tokens end_documents_at_eod",
    "TransformerBlock.__init__": "join_sums_and_norms recompute_first_mlps",
    "MoELayer.__init__": "build_dispatcher recompute_layer",
    "Float16Module.__init__": "keep_router_buffers widen_half_products",
    "apply_rotary_pos_emb": "rotate_pack_at_once fused_rope",
    "maybe_move_tensor_to_cpu": "count_npu_as_cuda splits_as_numpy",
    "DistributedOptimizer.__init__": "index_mixed_groups report_cuda_types",
    "load_parameter_state_from_dp_zero": "take_any_buffer_keys exchange_over_devices",
    "_get_param_data": "norm_of_offloaded_param norm_of_split_param",
    "DistributedOptimizer.load_state_dict": "match_distributed_rates keep_step_in_groups",
    "forward_backward_pipelining_with_interleaving": "send_whole_packs run_schedule",
    "forward_backward_pipelining_without_interleaving": "send_whole_packs run_schedule",
    "train_step": "seed_each_replica skip_listed_step",
    "save_checkpoint": "save_adapters save_atomically",
    "load_checkpoint": "load_in_two_parts upcycle load_model_or_checkpoint load_whole_or_fail",
    "load_args_from_checkpoint": "restore_model_options name_the_damage multiply_once",
}
# Each may read what an earlier one has written.
TRANSLATORS = """
    launch_local_layers fill_in_defaults
    tune_environment make_hccl_deterministic outlast_hccl evaluate_only_at_the_end
    resolve_mindspeed_spec
    translate_tokenizer imply_megatron_flags to_upstream_layout merge_profiler_flags
    follow_swiglu_switch follow_coc_synonyms extend_experts_over_tp follow_dispatch_synonyms
    translate_sparse translate_rope translate_window translate_delta translate_experts
    follow_attention_backend
    find_data send_only_kept_tokens allow_varying_lengths validate_one_at_a_time
    pack_instead_of_masking translate_for_family follow_compute_mode mark_our_checkpoints
    translate_o2 swap_core_output take_over_async_save take_over_steps
    choose_fast_experts record_the_layers
""".split()  # noqa: SIM905


def depth(patch: Patch) -> int:
    """How far out a wrapper lies. 0 if it is not listed."""
    for target, names in WRAPPERS.items():
        if (
            f".{patch.attribute}".endswith(f".{target}")
            and patch.function.__name__ in names.split()
        ):
            return 1 + names.split()[::-1].index(patch.function.__name__)
    return 0


def turn(translator: Callable) -> int:
    return TRANSLATORS.index(translator.__name__) if translator.__name__ in TRANSLATORS else -1
