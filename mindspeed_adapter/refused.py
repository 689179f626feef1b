"""Every flag that is refused, under its reason and remedy.

A word is `--flag`, then `=dest` if its argument has another name, then `:a` if only that value is
accepted, or `!a` if only that one is refused. Otherwise any true value is refused.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mindspeed_adapter.messages import dest_of

Table = dict[str, str]

NEEDS_TE = "It needs Transformer Engine, which runs only on CUDA. Remove the flag"
NEEDS_CUDA = "It needs CUDA or NCCL. Remove the flag"

# MindSpeed's, which Megatron lacks. They parse, with any values.
OF_MINDSPEED = {
    "The layers have no such scales. Such a model needs a --spec of your own.": """
        --scale-depth --embedding-multiplier-scale --output-multiplier-scale""",
    "There is no ALiBi. The nearest is --position-embedding-type rope.": """
        --square-alibi-mask --fill-neg-inf""",
    "Biases are in all of a layer's linears or, with --disable-bias-linear --add-qkv-bias, in "
    "Q, K and V alone. Use one of those.": """
        --add-dense-bias --add-output-layer-bias""",
    "Layers share no keys or values. The nearest is --group-query-attention.": """
        --share-kvstates --cla-share-factor""",
    "There is no LU-LoRA. The nearest is plain LoRA, with --lora-target-modules.": """
        --lu-lora-final-layer-index --lu-lora-lr --lu-lora-lr-ratio""",
    "There is no quantised training. Use --bf16.": "--qat-scheme",
    "There is no repair of a running job. Use --async-save with a short --save-interval, and "
    "resume.": "--enable-high-availability --enable-hbmfault-repair",
}
EVERYWHERE = {
    "Megatron parses it, and ignores it. Remove the flag.": """
        --apply-residual-connection-post-layernorm --openai-gelu --onnx-safe --vocab-extra-ids
        --dist-ckpt-save-pre-mcore-014""",
    "Megatron ignores it, and trains at the full batch size. Use --step-batch-size-schedule.": """
        --rampup-batch-size""",
    "Megatron fails on it. Use --init-method-std.": "--init-method-xavier-uniform",
    "Megatron would exit with status 0. Remove the flag, and use --recompute-granularity.": """
        --checkpoint-activations""",
}
WITHOUT_TE = {
    f"{NEEDS_TE}.": """
        --defer-embedding-wgrad-compute --delay-wgrad-compute --experimental-attention-variant
        --log-max-attention-logit --mla-down-proj-fusion --moe-router-fusion --qk-clip
        --symmetric-ar-type --te-rng-tracker --use-grouped-gemm-for-dense-mlp
        --use-te-activation-func --use-transformer-engine-op-fuser --te-precision-config-file
        --moe-mlp-glu-interleave-size --moe-shared-expert-glu-interleave-size
        --moe-single-grouped-weight --moe-single-grouped-bias --moe-expert-rank-capacity-factor""",
    f"{NEEDS_TE}, and use --moe-routing-trace-path.": "--save-tokens-per-expert-interval",
    f"{NEEDS_TE}, and use --swap-attention.": """
        --cpu-offloading-num-layers --fine-grained-activation-offloading""",
    f"{NEEDS_TE}, and use --bf16.": "--fp4-format=fp4",
    f"{NEEDS_TE}, and use --use-fused-rmsnorm.": "--fused-residual-rmsnorm",
    f"{NEEDS_TE}, and use one --context-parallel-size.": "--hybrid-context-parallel",
    f"{NEEDS_TE}, and use --moe-alltoall-overlap-comm.": "--overlap-moe-expert-parallel-comm",
    f"{NEEDS_TE}, and use --use-ascend-coc.": "--tp-comm-overlap",
    "It needs FlashMLA, which runs only on CUDA. Remove the flag.": "--cache-mla-latents",
}
OFF_CUDA = {
    f"{NEEDS_CUDA}.": """
        --batch-invariant-mode --enable-cuda-graph --external-cuda-graph --flash-decode
        --gpu-sniff-test-interval --inprocess-restart --log-device-memory-used --log-energy
        --log-straggler --moe-paged-stash --nvtx-ranges --optimizer-cuda-graph --use-sharp
        --pytorch-profiler-collect-chakra --record-memory-history --use-ring-exchange-p2p
        --use-nccl-ub=nccl_ub --cuda-graph-impl:none --pipeline-model-parallel-comm-backend!ucc
        --transformer-impl!inference_optimized""",
    f"{NEEDS_CUDA}, and use --use-distributed-optimizer.": "--use-megatron-fsdp --use-torch-fsdp2",
}
IN_LAUNCHERS = {
    "It belongs to Megatron-LM's own pretrain_gpt.py. Launch that, with `-m mindspeed_adapter "
    "run`.": """
        --fim-data --sft --logits-load-dir --inprocess-restart
        --overlap-moe-expert-parallel-comm""",
    "It is RL's. Launch `python -m mindspeed_adapter.train_rl`.": "--rollout-batch-size",
}
# slime's. They parse too.
OF_SLIME = {
    "RL here has no critic. Use --advantage-estimator grpo or gspo.": """
        --num-critic-only-steps --value-clip --gamma --lambd --megatron-config-path""",
    "For supervised tuning, use posttrain_gpt --stage sft.": """
        --loss-type:policy_loss --loss-mask-type --disable-compute-advantages-and-returns
        --debug-train-only""",
    "The loss and the advantages are those of docs/rl.md alone. Remove it.": """
        --eps-clip-c --use-unbiased-kl --normalize-advantages --disable-grpo-std-normalization
        --disable-rewards-normalization --use-rollout-logprobs --use-opsm --opsm-delta
        --custom-loss-function-path --custom-advantage-function-path --custom-tis-function-path
        --custom-pg-loss-reducer-function-path --custom-reward-post-process-path
        --reset-optimizer-states --use-stateless-adam --ref-update-interval""",
    "There is no distillation from a teacher. Remove it.": """
        --use-opd --opd-type --opd-kl-coef --opd-teacher-load --opd-teacher-ckpt-step""",
    "Each response comes whole from the current weights. Remove it.": """
        --partial-rollout --mask-offpolicy-in-partial-rollout --update-weights-interval:1
        --keep-old-actor --buffer-filter-path --rollout-buffer-url --fetch-trajectory-retry-times
        --min-batch-collection-ratio --rollout-task-type""",
    "Put that code in --custom-generate-function-path, --custom-rm-path or "
    "--dynamic-sampling-filter-path.": """
        --rollout-function-path --eval-function-path --rollout-sample-hook-path
        --rollout-data-postprocess-path --rollout-sample-filter-path
        --rollout-all-samples-process-path --custom-convert-samples-to-train-data-path""",
    "Prompts are text, in --prompt-data and --eval-prompt-data, under the same columns.": """
        --disable-rollout-global-dataset --data-source-path --multimodal-keys --eval-config
        --eval-input-key --eval-label-key --eval-tool-key""",
    "Limit lengths with --rollout-max-prompt-len and --rollout-max-response-len, or their "
    "--eval-* forms.": "--rollout-max-context-len --eval-max-context-len --eval-min-new-tokens",
    "The trainer is Megatron, with the whole of --hf-checkpoint's model. Remove it.": """
        --train-backend:megatron --custom-model-provider-path --only-train-params-name-list
        --freeze-params-name-list --custom-megatron-before-train-step-hook-path
        --custom-megatron-before-log-prob-hook-path --custom-megatron-init-path""",
    "MTP layers are not trained in RL. Remove it.": "--enable-mtp-training",
    "Use --use-rollout-routing-replay.": "--use-routing-replay",
    "Name a checkpoint's iteration by its folder, in --load or --ref-load.": """
        --start-rollout-id --ref-ckpt-step""",
    "The job starts its own engines, all alike, and has no router. Remove it.": """
        --rollout-external-engine-addrs --prefill-num-servers --sglang-config --http-proxy
        --use-distributed-post""",
    "Engines are watched by --rollout-timeout. Remove it.": """
        --rollout-health-check-interval --rollout-health-check-timeout
        --rollout-health-check-first-wait""",
    "Weight updates have their own format, and are always checked. Remove it.": """
        --update-weight-delta-encoding --update-weight-delta-checksum --check-weight-update-equal
        --custom-update-weight-post-write-path --update-weight-disk-keep-files""",
    "It tunes a part of slime that has no counterpart here. Remove it.": """
        --qwen-gdn-backend --release-train --recompute-loss-function --allgather-cp
        --rollout-data-transport --balance-by-flops --log-probs-max-tokens-per-gpu
        --megatron-deepgemm-forward-layers --megatron-deepgemm-forward-modules
        --megatron-deepgemm-moe-forward-layers --megatron-deepgemm-moe-forward-modules""",
    "Export the variables, or pass them to `ray job submit`.": "--train-env-vars",
    "The logged figures are fixed. Compute others from --save-debug-rollout-data.": """
        --use-rollout-entropy --get-mismatch-metrics --wandb-always-use-train-step --log-multi-turn
        --log-passrate --log-reward-category --log-correct-samples --dump-details
        --custom-rollout-log-function-path --custom-eval-rollout-log-function-path
        --save-debug-train-data""",
    "It serves slime's own debugging and tests. Remove it.": """
        --debug-rollout-only --load-debug-rollout-data --load-debug-rollout-data-subsample
        --load-forge-rollout-data --memory-snapshot-dir --memory-snapshot-num-steps
        --profile-target --memory-recorder --ci-test --ci-disable-kl-checker --ci-save-grad-norm
        --ci-load-grad-norm --ci-train-rollout-logprob-abs-diff-threshold""",
}
IN_RL = {
    "Only Megatron's own training loop reads it. Remove it.": """
        --data-path --train-data-path --valid-data-path --test-data-path --mock-data --train-samples
        --skip-train --step-batch-size-schedule --exit-interval --exit-duration-in-mins --profile
        --exit-signal-handler --non-persistent-ckpt-type --stage
        --log-throughput --log-params-norm --check-for-spiky-loss --check-for-large-grads --pack
        --check-weight-hash-across-dp-replicas-interval --perform-rl-step --is-instruction-dataset
        --reset-attention-mask --reset-position-ids --neat-pack --fix-sub-seq-length:-1
        --prompt-type --map-keys --max-samples --manual-gc --empty-unused-memory-level
        --save-wgrads-interval --save-dgrads-interval --num-train-epochs --enable-mg2hf-convert
        --peak-tflops""",
    "The indexer is frozen. Remove it.": "--indexer-loss-coeff=dsa_indexer_loss_coeff",
    "Name the run with --wandb-group, --wandb-team and --wandb-dir.": """
        --wandb-exp-name --wandb-entity --wandb-save-dir""",
    "Weights must be whole after each step, to be sent. Remove it.": "--overlap-param-gather",
    "MTP layers are not trained. Engines keep the checkpoint's. Remove it.": "--mtp-num-layers",
    "Engines are sent whole weights, with no adapters. Remove it.": "--lora-target-modules",
    "Only transformer models are supported. Remove it.": "--hybrid-layer-pattern",
    "Engines would route otherwise. Remove it.": """
        --fix-router --moe-expert-capacity-factor --moe-input-jitter-eps --moe-router-force-biased
        --moe-router-force-load-balancing""",
}
# MindSpeed's own options, which a launch's parser does not know and a framework may hand over.
IN_FRAMEWORKS = {
    "It changes what is computed, and is not implemented. Remove it.": """
        --alibi-fusion-attn-type --alibi-diagonal-opposite --pre-tockens:65536 --next-tockens
        --optimizer-selection:fused_adamw --use-ema --quant-grads --quant-states --qad-enable
        --moe-model-type:megatron_moe --moe-use-sinkhorn --noisy-gate-policy
        --use-dsa-absorb --use-fused-sparse-flash-attention
        --use-flash-attn-npu-batch-invariant --dist-train --optimized-mbs-list""",
    "Set Megatron's own fields for MLA and YaRN instead.": """
        --multi-head-latent-attention --qk-nope-head-dim --qk-rope-head-dim --yarn-scaling-factor:1
        --rope-scaling-beta-fast:32 --rope-scaling-beta-slow:1""",
}
ONLY_FASTER = """
    adaptive_memory_optimization adaptive_recompute_device_swap async_log_allreduce
    attention_mask_on_cpu compress_activation compress_dense compress_optimizer enable_zero3
    hccl_group_buffer hccl_group_buffer_adaptive jit_compile layerzero megatron_cp_in_bnsd
    moe_adaptive_recompute_activation moe_allgather_overlap_comm moe_alltoall_mc2 moe_bmm_mc2
    moe_unperm2_mem_optim_swap optimize_send_recv_comm
    optimize_vpp_send_recv_comm param_and_grad_buffer_pad reset_bucket_group_order smart_swap
    swap_layer_input use_fusion_attn_v2 use_nanopipe use_nd_matmul use_pipe_experts
    use_ulysses_allgather_kv virtual_optimizer balanced_moe_experts enable_expert_placement
"""
IN_PREPROCESS = {
    "Split the text beforehand, and give each document as a list of sentences.": """
        --split-sentences --keep-newlines --lang""",
    "Set --workers to the number of free cores.": """
        --find-optimal-num-workers --workers-to-check --max-documents --performance-dir""",
    "Put the template in the tokenizer's folder, as chat_template.jinja.": """
        --prompt-type-path --chat-template""",
    "It is for reward data.": "--dataset-additional-keys --placeholder-token --reward-tokens",
    "Prepare each dataset alone, and blend them with --data-path in training.": """
        --datasets --dataset-dir --mix-strategy --interleave-probs --merge-group-keys""",
    "Download the data, and name its files with --input.": "--hf-datasets-params --script-data-dir",
    "Padding is decided in training.": "--pad-to-multiple-of",
}


class Refusal(NamedTuple):
    flag: str
    dest: str
    accepted: str
    only: str | None

    @property
    def name(self) -> str:
        return f"{self.flag} {self.only}" if self.only else self.flag

    def applies(self, settings: Any) -> bool:
        """`settings` is the arguments, or a config."""
        if (value := getattr(settings, self.dest, None)) is None:
            return False
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        if self.only or self.accepted:  # 0.00 is 0.
            return text == self.only if self.only else re.sub(r"\.0*$", "", text) != self.accepted
        return bool(value) or self.dest.startswith("refused_")


def is_foreign(table: Table) -> bool:
    """Whether Megatron's parser lacks its flags."""
    return table is OF_MINDSPEED or table is OF_SLIME


def rows(table: Table) -> Iterator[tuple[str, list[Refusal]]]:
    # An attribute of its own, since the name of a MindSpeed flag may be another setting's.
    prefix = "refused_" * is_foreign(table)
    for reason, words in table.items():
        found = re.findall(r"(--[\w-]+)=?(\w*):?([^\s!]*)!?(\S*)", words)
        yield (
            reason,
            [
                Refusal(flag, dest or prefix + dest_of(flag), accepted, only)
                for flag, dest, accepted, only in found
            ],
        )


def problems(table: Table, settings: Any, where: str = "here") -> Iterator[str]:
    for reason, refusals in rows(table):
        if names := [each.name for each in refusals if each.applies(settings)]:
            verb = "are" if names[1:] else "is"
            yield f"{', '.join(names)} {verb} not supported {where}. {reason}"
