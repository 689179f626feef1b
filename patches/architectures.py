"""MindSpeed-LLM's models and methods that the adapter lacks. Their flags parse, and are refused."""

from typing import Any

from mindspeed_adapter.patches.feature import Feature

feature = Feature("architectures")

# A reason with its alternative, and its flags. `=` marks one that takes a value, and `+` several.
REFUSED = {
    "There is no sparse attention with an indexer. The nearest is plain "
    "--multi-latent-attention.": """
        enable-dsa-indexer index-topk= index-n-heads= index-head-dim= indexer-loss-coeff=
        index-share-for-mtp-iteration index-skip-topk-offset= index-topk-freq=
        use-sparse-flash-attn use-fused-lightning-indexer use-fused-lightning-indexer-loss
        no-use-sparse-c8-indexer apply-rope-no-in-complex max-batch-size=""",
    "There are none of DeepSeek-V4's compressed attention, hyper-connections and hashed routing. "
    "The nearest is DeepSeek-V3.": """
        kv-compress compress-ratios+ compress-rope-theta= original-seq-len= rope-factor= o-groups=
        o-lora-rank= sliding-window-size= enable-mhc hc-mult= use-fused-mhc use-triton-mhc
        n-hash-layers= mtp-spec+""",
    "There are none of Qwen3-Next's gated attention and delta layers. The nearest is a Mamba2 "
    "hybrid, with --hybrid-layer-pattern.": """
        full-attention-interval= no-enable-linear-qkv use-triton-gdn""",
    "A norm's weight has the model's dtype, and an fp32 master. For all weights in fp32, remove "
    "--bf16.": "init-norm-weight-in-fp32 rmsnorm-weight-in-fp32",
    "The layers have no norms after attention or the MLP, and no caps or extra scales. Such a "
    "model needs a --spec of your own.": """
        post-norm input-embeds-norm output-logit-softcapping= query-pre-attn-scalar= scale-depth=
        embedding-multiplier-scale= output-multiplier-scale=""",
    "There is no gated tanh GELU. The nearest is --quick-geglu.": "gelu-tanh",
    "Windows are set as in Megatron. For a window of N on every other layer, use --window-size "
    "N-1,0 --window-attn-skip-freq 2.": "interleave-sliding-window=",
    "There is no LongRoPE or dynamic scaling. The nearest is --rope-scaling-type yarn.": """
        long-factor= short-factor= long-mscale= short-mscale= longrope-freqs-type=
        dynamic-factor=""",
    "There is no ALiBi. The nearest is --position-embedding-type rope.": """
        square-alibi-mask fill-neg-inf""",
    "Biases are in all of a layer's products or, with --disable-bias-linear --add-qkv-bias, in "
    "Q, K and V alone. Use one of those.": "add-dense-bias add-output-layer-bias skip-bias-add",
    "Layers share no keys or values. The nearest is --group-query-attention.": """
        share-kvstates cla-share-factor=""",
    "There is one pipeline schedule with virtual stages, Megatron's. Use "
    "--num-layers-per-virtual-pipeline-stage.": "schedules-method=",
    "The schedule does not move recomputation into the pipeline's bubbles. Without the flag, the "
    "same layers are recomputed during backward.": "recompute-in-advance recompute-in-bubble",
    "Tensor parallelism has one dimension. Use --tensor-model-parallel-size with "
    "--sequence-parallel.": "tp-2d tp-x= tp-y=",
    "There is no training on preference pairs. The nearest is --stage sft on the chosen "
    "answers.": "is-pairwise-dataset dpo-loss-type=",
    "There is no LU-LoRA. The nearest is plain LoRA, with --lora-target-modules.": """
        lu-lora-final-layer-index= lu-lora-lr= lu-lora-lr-ratio=""",
    "There is no quantised training. Use --bf16.": "qat-scheme=",
    "There is no repair of a running job. Use --async-save with a short --save-interval, and "
    "resume.": "enable-high-availability enable-hbmfault-repair",
    "The adapter runs on PyTorch. Remove the flag.": "ai-framework=",
    "Training generates no text. Generate from the model that `mindspeed-adapter export-hf` "
    "writes.": "max-new-tokens=",
}
ARITY: dict[str, dict[str, Any]] = {"=": {"type": str}, "+": {"nargs": "+"}}

for _note, _words in REFUSED.items():
    for _word in _words.split():
        _name = _word.rstrip("=+")
        # Its own attribute, since the flag's name may be another setting's.
        _dest = f"refused_{_name.replace('-', '_')}"
        _parsing = ARITY.get(_word[-1], {"action": "store_true"})
        feature.flag(f"--{_name}", _note, status="refused", dest=_dest, **_parsing)
feature.flag(
    "--tokenizer-padding-side",
    "Samples are padded on the right, where causal attention needs no mask. Only `right` is "
    "accepted.",
    status="refused",
    choices=["left", "right"],
    default="right",
)
