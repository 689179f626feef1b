"""Megatron's flags that change a result, each in a model, and layouts that split that model."""

from tests.support.layouts import CP2, EP2, FULL, INTERLEAVED, OVERLAPS, PP2, SHARED, SP2, TP2
from tests.support.training import TINY

BASE = f"""{TINY} --train-iters 2 --global-batch-size 8 --attention-dropout 0 --hidden-dropout 0
    --init-method-std 0.1 --adam-eps 1e-3 --clip-grad 0.3 --log-params-norm --seed 7
    --eval-iters 1 --eval-interval 2"""
ROPE = "--position-embedding-type rope --normalization RMSNorm --disable-bias-linear"
MOE = f"{ROPE} --swiglu --num-experts 4 --moe-router-topk 2"
MLA = """--multi-latent-attention --q-lora-rank 12 --kv-lora-rank 10 --qk-head-dim 6
    --qk-pos-emb-head-dim 4 --v-head-dim 8 --qk-layernorm"""
BALANCING = "--moe-router-load-balancing-type"
BIAS = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"

SPLIT, STAGED = (4, f"{SP2} {CP2}"), (4, f"{PP2} {OVERLAPS}")
DENSE = [SPLIT, STAGED, (2, TP2)]
NO_CP = [(4, f"{SP2} {PP2}"), (4, f"{TP2} {OVERLAPS}")]
ETP1 = "--expert-tensor-parallel-size 1"
WHOLE_EXPERTS = f"{SP2} {EP2} {ETP1}"
EXPERTS = [(4, f"{WHOLE_EXPERTS} {CP2}"), (4, f"{PP2} {EP2} {OVERLAPS}"), (4, SP2)]

QUICK = {
    "gpt": (
        "--eod-mask-loss --reset-position-ids --embedding-init-method-std 0.2 --weight-decay 0.5",
        [(4, f"{TP2} {PP2} --make-vocab-size-divisible-by 512 --loss-chunk-size 8")],
    ),
    # Two samples that start alike would tie for an expert's last place. So would a sample's
    # repeated first token, under RoPE.
    "capacity": (
        f"""{MOE} --moe-expert-capacity-factor 0.7 --moe-aux-loss-coeff 0.3 --moe-z-loss-coeff 0.1
        --moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate
        --use-cpu-initialization --micro-batch-size 1 --position-embedding-type learned_absolute""",
        EXPERTS[:1],
    ),
    "biased experts": ("--num-experts 4 --moe-aux-loss-coeff 0.3", [(2, WHOLE_EXPERTS)]),
    "sinks": (f"{ROPE} --softmax-type learnable --no-use-flash-attn --qk-l2-norm", [(2, TP2)]),
    "sinkhorn": (f"{MOE} {BALANCING} sinkhorn {MLA}", [(2, f"{CP2} {EP2} {OVERLAPS}")]),
    "mamba": (
        "--hybrid-layer-pattern M*M- --num-layers 4 --mamba-num-groups 2 --mamba-head-dim 8 "
        f"--mamba-state-dim 4 --mamba-num-heads 8 --is-hybrid-model {ROPE}",
        [(4, f"{SP2} {PP2}")],
    ),
}
SLOW = {
    "gpt everywhere": (f"{QUICK['gpt'][0]} --no-use-fused-cross-entropy", DENSE),
    "capacity everywhere": (QUICK["capacity"][0], EXPERTS[1:]),
    "attention": (
        f"""{ROPE} --group-query-attention --num-query-groups 2 --kv-channels 12 --qk-layernorm
        --apply-wd-to-qk-layernorm --add-qkv-bias --attention-output-gate --rotary-base 50
        --rotary-percent 0.5 --rotary-interleaved --rotary-seq-len-interpolation-factor 2
        --window-size 5,0 --window-attn-skip-freq 2 --apply-layernorm-1p --norm-epsilon 1e-2
        --squared-relu --untie-embeddings-and-output-weights --attn-logit-softcapping 2""",
        DENSE,
    ),
    "one query group": (
        f"{ROPE} --group-query-attention --num-query-groups 1 --qk-layernorm --use-rope-scaling",
        [SPLIT, (2, TP2)],
    ),
    "off by one": ("--softmax-type off-by-one --no-use-flash-attn --qk-layernorm", NO_CP),
    "yarn": (
        """--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-beta-fast 8
        --yarn-beta-slow 2 --yarn-original-max-position-embeddings 8 --mscale 1.5
        --no-yarn-correction-range-round-to-int --swiglu""",
        [SPLIT, STAGED],
    ),
    "no rope in some layers": (
        f"{ROPE} --no-rope-freq 2 --reset-attention-mask --calculate-per-token-loss "
        "--eod-mask-loss",
        [SPLIT, STAGED],
    ),
    "mup": (
        f"""{ROPE} --use-mup --mup-base-hidden-size 16 --mup-base-head-dim 4 --mup-embedding-mult 2
        --mup-output-mult 0.4 --mup-attn-scale-power 0.7 --dataloader-inter-document-masking""",
        [SPLIT, STAGED],
    ),
    "rates": (
        """--decoupled-lr 0.1 --decoupled-min-lr 0.05 --min-lr 1e-3 --lr-decay-style linear
        --adam-beta1 0.5 --adam-beta2 0.7 --start-weight-decay 0.1 --end-weight-decay 0.9
        --weight-decay-incr-style linear --train-iters 3 --mlp-chunks-for-training 2""",
        [SPLIT, STAGED],
    ),
    "sgd": ("--optimizer sgd --sgd-momentum 0.5 --train-iters 3", NO_CP[:1]),
    "prediction": (
        f"{ROPE} --mtp-num-layers 2 --mtp-loss-scaling-factor 0.7 --eod-mask-loss",
        [SPLIT, STAGED],
    ),
    "repeated prediction": (
        f"""{MOE} {MLA} --mtp-num-layers 2 --mtp-use-repeated-layer --mtp-detach-heads
        --mscale-all-dim 0.5 --rotary-scaling-factor 2 --rope-type yarn --calculate-per-token-loss
        --moe-aux-loss-coeff 0.3 --moe-z-loss-coeff 0.1""",
        EXPERTS[:2],
    ),
    "groups": (
        f"""{MOE} {BIAS} --moe-router-bias-update-rate 0.05 --moe-router-num-groups 2
        --moe-router-group-topk 1 --moe-router-topk-scaling-factor 2 --moe-router-dtype fp32
        {BALANCING} seq_aux_loss aux_loss --moe-aux-loss-coeff 0.3 0.2 --moe-layer-freq 2
        --moe-ffn-hidden-size 12 --moe-grouped-gemm --num-layers 4""",
        EXPERTS,
    ),
    "losses of groups": (
        f"""{MOE} {BALANCING} group_limited_greedy --num-experts 8 --moe-router-num-groups 4
        --moe-router-group-topk 3 --moe-router-topk 2 --moe-aux-loss-coeff 0.3
        --moe-device-level-aux-loss-coeff 0.5 --moe-comm-aux-loss-coeff 0.7
        --calculate-per-token-loss""",
        EXPERTS,
    ),
    "zero experts": (
        f"""{MOE} {MLA} --spec mindspeed_adapter.models.longcat layer_spec --num-zero-experts 3
        --enable-mla-scale-kv-lora --moe-router-enable-expert-bias --moe-aux-loss-coeff 0.3
        --moe-router-bias-update-rate 0.05 --moe-z-loss-coeff 0.1 --reset-attention-mask""",
        EXPERTS,
    ),
    "second base": (
        f"{ROPE} --interleave-sliding-window 5 --window-rotary-base 7 --reset-attention-mask",
        [SPLIT, STAGED],
    ),
    "top 1": (
        f"""{ROPE} --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.5
        --num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax --moe-apply-probs-on-input""",
        EXPERTS,
    ),
    "biased experts everywhere": (QUICK["biased experts"][0], [EXPERTS[1], (4, f"{SP2} {ETP1}")]),
    "ways to reduce": (
        f"{MOE} --moe-aux-loss-coeff 0.3 --moe-shared-expert-intermediate-size 8",
        [
            (4, f"{EP2} --ddp-average-in-collective {SHARED}"),
            (4, f"{EP2} {OVERLAPS} --num-distributed-optimizer-instances 2"),
            (4, f"{SP2} {ETP1} --use-distributed-optimizer --ddp-average-in-collective"),
            (
                4,
                "--expert-tensor-parallel-size 2 --expert-model-parallel-size 2 "
                "--moe-layer-recompute",
            ),
        ],
    ),
    "ways to stage": (
        "--num-layers 4 --no-position-embedding --use-rotary-position-embeddings",
        [
            (4, f"{INTERLEAVED} {OVERLAPS} --use-tp-pp-dp-mapping"),
            (
                4,
                f"{TP2} {PP2} {FULL} --distribute-saved-activations "
                "--decoder-last-pipeline-num-layers 1",
            ),
            (
                2,
                f"{PP2} --account-for-embedding-in-pipeline-split "
                "--account-for-loss-in-pipeline-split",
            ),
        ],
    ),
    "schedules": (
        """--lr-decay-style WSD --lr-wsd-decay-style cosine --lr-wsd-decay-iters 2
        --lr-decay-iters 4 --lr-warmup-iters 1 --lr-warmup-init 1e-3 --train-iters 4
        --iterations-to-skip 3""",
        [STAGED],
    ),
    "global": (f"{MOE} {BALANCING} global_aux_loss --moe-aux-loss-coeff 0.3", EXPERTS[:1]),
    "quantiles": (f"{MOE} {BALANCING} quantile_balancing", EXPERTS[:2]),
    "padded to capacity": (
        f"""{MOE} --moe-token-dispatcher-type alltoall --moe-expert-capacity-factor 0.7
        --moe-pad-expert-input-to-capacity --moe-token-drop-policy position""",
        EXPERTS[1:2],
    ),
    "recomputed": (
        f"{MOE} {BIAS} --moe-z-loss-coeff 0.1 --num-layers 4",
        [(4, f"{INTERLEAVED} {FULL} {EP2}")],
    ),
}
