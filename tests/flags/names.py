"""The flags that Megatron lacks, and two or more of MindSpeed-LLM's training scripts pass."""

NAMES = """
    add-dense-bias add-output-layer-bias add-rmsnorm-offset apply-rope-no-in-complex
    attention-mask-type beta-fast beta-slow coc-fused-kernel compress-ratios compress-rope-theta
    context-parallel-algo cp-attention-mask-type disable-gloo-group dpo-loss-type enable-dsa-indexer
    enable-hbmfault-repair enable-hf2mg-convert enable-high-availability enable-mg2hf-convert
    enable-mhc enable-mla-absorb enable-mla-scale-kv-lora enable-mla-scale-q-lora
    enable-recompute-layers-per-pp-rank enable-thinking first-k-dense-replace fix-router
    fix-sub-seq-length full-attention-interval gelu-tanh gemm-gradient-accumulation-fusion
    handler-name hc-mult hccl-op-mode hf-cfg-dir high-freq-factor index-head-dim index-n-heads
    index-share-for-mtp-iteration index-skip-topk-offset index-topk index-topk-freq
    indexer-loss-coeff init-norm-weight-in-fp32 input-embeds-norm interleave-sliding-window
    is-instruction-dataset is-pairwise-dataset kv-compress kv-head-repeat-before-uly-alltoall
    long-factor long-mscale longrope-freqs-type lora-alpha lora-fusion lora-r lora-target-modules
    loss-chunk-size loss-compute-mode low-freq-factor mamba-chunk-size mamba-d-conv mamba-expand
    max-batch-size max-new-tokens mg-save-dir mla-fa-without-pad mla-mm-split mla-swap-core-attn-out
    mla-up-proj-tp-overlap model-type-hf moe-alltoall-overlap-comm moe-comm-aux-loss-coeff
    moe-device-level-aux-loss-coeff moe-fb-overlap moe-intermediate-size moe-permutation-async-comm
    moe-tp-extend-ep moe-zero-memory mtp-mem-efficient-logits n-hash-layers n-shared-experts
    neat-pack no-enable-linear-qkv no-pad-to-seq-lengths no-shared-storage no-shuffle
    no-use-sparse-c8-indexer noop-layers norm-topk-prob npu-deterministic num-layer-list
    num-zero-experts o-groups o-lora-rank o2-gradient o2-optimizer original-max-position-embeddings
    original-seq-len output-layer-slice-num output-logit-softcapping output-prefix pack
    pad-to-multiple-of padded-samples partial-rotary-factor post-norm profile-level
    profile-record-shapes profile-save-path profile-with-cpu prompt-type query-pre-attn-scalar
    recompute-activation-function recompute-activation-function-num-layers recompute-in-advance
    recompute-mla-up-proj recompute-norm recompute-norm-num-layers reuse-fp32-param
    rmsnorm-weight-in-fp32 rope-factor rope-scaling-mscale rope-scaling-mscale-all-dim
    rope-scaling-original-max-position-embeddings rope-scaling-type router-gating-in-fp32
    schedules-method seq-aux shape-order shared-expert-gate short-factor short-mscale
    sliding-window-size stage swap-attention swap-optimizer swap-optimizer-times
    tokenizer-name-or-path tokenizer-not-use-fast tokenizer-padding-side topk-softmax-in-fp32 tp-2d
    tp-x tp-y ulysses-degree-in-cp use-ascend-coc use-ascend-mc2 use-cp-send-recv-overlap
    use-fused-lightning-indexer use-fused-lightning-indexer-loss use-fused-mhc
    use-fused-moe-token-permute-and-unpermute use-fused-ring-attention-update use-fused-rmsnorm
    use-fused-rotary-pos-emb use-fused-swiglu use-glm-rope use-sparse-flash-attn use-triton-gdn
    variable-seq-lengths workers
"""
USED = [f"--{name}" for name in NAMES.split()]
