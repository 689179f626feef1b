"""The list of a model's options: it is complete, and a resume takes all of it."""

import argparse
import dataclasses
from pathlib import Path

import pytest
import torch
from megatron.core.transformer import MLATransformerConfig
from megatron.training.arguments import add_megatron_arguments
from megatron.training.models.gpt import GPTModelConfig
from megatron.training.models.hybrid import HybridModelConfig

from mindspeed_adapter.checkpoints import saved_model
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.models.config import ELSEWHERE, OPTIONS
from tests.checkpoints.jobs import train_on_rank
from tests.hf.models import NO_TEXT, save_model
from tests.support.ranks import RankFailed, run_ranks
from tests.support.training import losses, words

OTHERS = Path(__file__).with_name("other_fields.txt")
RUN = f"""
    --seq-length 16 --micro-batch-size 2 --train-iters 3 --lr 1e-2 --log-interval 1 --eval-iters 0
    --num-workers 0 --no-one-logger --init-method-std 0.3 {NO_TEXT}
"""
SIZES = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 32
    --vocab-size 512
"""
ROPE = f"{SIZES} --position-embedding-type rope --rotary-base 50"
INDEXED = """
    --multi-latent-attention --q-lora-rank 6 --qk-head-dim 6 --qk-pos-emb-head-dim 4 --qk-layernorm
    --enable-dsa-indexer --index-topk 3 --index-n-heads 5 --index-head-dim 8 --num-experts 4
    --disable-bias-linear --swiglu --attention-dropout 0
"""
# Some options exclude each other, so it takes several models. Each has its run's flags.
MODELS = {
    "dense": (
        f"""{ROPE} --spec tests.models.acme layer_spec --ffn-hidden-size 40 --swiglu
        --make-vocab-size-divisible-by 8 --hidden-dropout 0.3 --attention-dropout 0.2
        --untie-embeddings-and-output-weights --normalization RMSNorm --norm-epsilon 0.1
        --apply-layernorm-1p --disable-bias-linear --add-qkv-bias --attention-output-gate
        --qk-layernorm --window-size 3,0 --window-attn-skip-freq 2 --partial-rotary-factor 0.5
        --use-glm-rope --rotary-seq-len-interpolation-factor 2 --rope-scaling-type llama3
        --rope-scaling-factor 3 --low-freq-factor 2 --high-freq-factor 5 --kv-channels 12
        --original-max-position-embeddings 24 --group-query-attention --num-query-groups 2""",
        "",
    ),
    "muP": (
        f"""{SIZES} --position-embedding-type rope --use-mup --mup-base-hidden-size 16
        --mup-base-head-dim 4 --mup-width-mult 2 --mup-embedding-mult 3 --mup-output-mult 0.7
        --mup-attn-scale-power 0.8 --squared-relu --qk-l2-norm --softmax-type learnable
        --no-rope-freq 2 --hidden-dropout 0""",
        "--no-use-flash-attn --no-bias-gelu-fusion",
    ),
    "YaRN": (
        f"""{SIZES} --position-embedding-type yarn --rotary-scaling-factor 3 --quick-geglu
        --yarn-original-max-position-embeddings 8 --no-yarn-correction-range-round-to-int
        --glu-linear-offset 1 --activation-func-clamp-value 0.5 --disable-bias-linear
        --num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax --norm-topk-prob
        --moe-apply-probs-on-input --moe-layer-freq [1,1]""",
        "--no-bias-gelu-fusion",
    ),
    "MLA": (
        f"""{ROPE} --multi-latent-attention --q-lora-rank 6 --kv-lora-rank 10 --qk-head-dim 6
        --qk-pos-emb-head-dim 4 --v-head-dim 8 --rope-type yarn --rope-scaling-type yarn
        --rope-scaling-factor 4 --beta-fast 2 --beta-slow 0.5 --rope-scaling-mscale 0.7
        --rope-scaling-mscale-all-dim 1.3 --rope-scaling-original-max-position-embeddings 8
        --disable-bias-linear --swiglu --num-experts 8 --first-k-dense-replace 1
        --moe-intermediate-size 12 --n-shared-experts 2 --shared-expert-gate --moe-router-topk 4
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias --router-gating-in-fp32
        --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5
        --mtp-num-layers 2 --mtp-use-repeated-layer --mtp-before-final-norm --qk-layernorm
        --latent-norm-epsilon 0.01""",
        "",
    ),
    "delta": (
        f"""{ROPE} --linear-attention-freq 2 --linear-conv-kernel-dim 3 --linear-key-head-dim 6
        --linear-value-head-dim 4 --linear-num-key-heads 2 --linear-num-value-heads 4""",
        "",
    ),
    "sparse": (
        f"""{ROPE} {INDEXED} --index-topk-pattern FS --apply-rope-no-in-complex""",
        "--indexer-loss-coeff 0.5",
    ),
    "compressed": (
        f"""{ROPE} {INDEXED} --kv-compress --enable-mhc --compress-ratios 4 3 --o-groups 2
        --o-lora-rank 6 --compress-rope-theta 70 --sliding-window-size 3 --n-hash-layers 1
        --hc-mult 2 --hc-sinkhorn-iters 3 --hc-eps 0.01""",
        "",
    ),
    "caps": (
        f"""{ROPE} --gelu-tanh --input-embeds-norm --query-pre-attn-scalar 3
        --attn-logit-softcapping 2 --output-logit-softcapping 3 --interleave-sliding-window 4
        --window-rotary-base 7 --dynamic-factor 2""",
        "",
    ),
    "LongCat": (
        f"""{ROPE} --spec mindspeed_llm.tasks.models.spec.longcat_spec layer_spec --swiglu
        --multi-latent-attention --q-lora-rank 6 --qk-head-dim 6 --qk-pos-emb-head-dim 4
        --v-head-dim 8 --enable-mla-scale-q-lora --enable-mla-scale-kv-lora --disable-bias-linear
        --num-experts 4 --num-zero-experts 3 --ffn-hidden-size 20 --moe-ffn-hidden-size 12
        --moe-router-load-balancing-type softmax_topk --moe-router-enable-expert-bias""",
        "",
    ),
    "LongRoPE": (
        f"""{ROPE} --rope-scaling-type longrope --rope-scaling-original-max-position-embeddings 8
        --long-factor 1,2,3,4 --short-factor 1,1,1,2 --long-mscale 1.5 --short-mscale 1.2
        --num-experts 8 --moe-router-num-groups 4 --moe-router-group-topk 3 --swiglu
        --moe-router-group-score-topk 1 --disable-bias-linear""",
        "--moe-aux-loss-coeff 0.3",
    ),
    "Sinkhorn": (
        f"""{ROPE} --num-experts 4 --moe-router-load-balancing-type sinkhorn --swiglu
        --disable-bias-linear""",
        "",
    ),
    "hybrid": (
        f"""{ROPE} --hybrid-layer-pattern M*-E --mamba-state-dim 6 --mamba-head-dim 8
        --mamba-num-groups 2 --mamba-num-heads 12 --mamba-expand 3 --mamba-d-conv 3
        --mamba-norm-epsilon 0.1 --mamba-chunk-size 4 --num-experts 4 --moe-latent-size 6""",
        "",
    ),
    "LoRA": (
        "--hf-model {} --lora-target-modules linear_qkv --lora-r 2 --lora-alpha 7",
        "",
    ),
}
# One has no flag. The other needs a vision model's positions.
UNREACHABLE = {"softmax_scale", "mrope_section"}


@pytest.fixture(scope="module")
def parser():
    return add_megatron_arguments(argparse.ArgumentParser())


@pytest.mark.releases
def test_every_config_field_is_an_option_or_is_known_not_to_be(parser):
    configs = (MLATransformerConfig, GPTModelConfig, HybridModelConfig)
    names = {field.name for config in configs for field in dataclasses.fields(config)}
    groups = [x for x in parser._action_groups if x.title in ("network size", "moe", "mla")]
    names |= {action.dest for group in groups for action in group._group_actions}
    listed = {x for name, option in OPTIONS.items() for x in (name, *option.fields.split())}
    lines = (line for line in OTHERS.read_text().splitlines() if not line.startswith("#"))
    others = set(" ".join(lines).split())
    assert len(groups) == 3 and not listed & others
    assert sorted(names - listed - others) == [], f"Add them to models/config.py, or to {OTHERS}."


@pytest.mark.releases
def test_the_list_has_the_parsers_defaults_and_every_flag_of_an_option(parser):
    defaults, flags = vars(parser.parse_args([])), parser._option_string_actions
    for name in OPTIONS.keys() - {*ELSEWHERE, "softmax_scale"}:
        option = OPTIONS[name]
        assert defaults[name] in (None, option.default), name
        setting = {flag for flag, action in flags.items() if action.dest == name}
        assert setting <= set(option.spellings) <= flags.keys(), name


@pytest.fixture(scope="module")
def train(data_flags):
    def run(*flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MINDSPEED_ADAPTER_FAMILIES", "tests.models.acme")
            return run_ranks(1, train_on_rank, words(data_flags[4:], RUN, *flags))

    return run


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    """Each model's folder, and its uninterrupted run."""
    source, found = save_model(tmp_path_factory.mktemp("source")), {}
    for name, (model, flags) in MODELS.items():
        folder = tmp_path_factory.mktemp("saved")
        found[name] = folder, train(model.format(source), flags, "--save-interval 1 --save", folder)
    return found


def test_between_them_the_models_set_every_option(runs):
    changed = set()
    for folder, _ in runs.values():
        saved = vars(saved_model.read_common_state(folder / "iter_0000001")["args"])
        changed |= {name for name, x in OPTIONS.items() if saved.get(name) not in (None, x.default)}
    assert sorted(OPTIONS.keys() - changed - {*ELSEWHERE, *UNREACHABLE}) == []


@pytest.mark.parametrize(
    ("name", "asking"),
    [(name, "--use-checkpoint-args") for name in MODELS]
    + [pytest.param(x, "", marks=[pytest.mark.slow] * (x not in ("dense", "MLA"))) for x in MODELS],
)
def test_a_resume_needs_no_flag_of_the_model(train, runs, name, asking):
    folder, whole = runs[name]
    resumed = train(MODELS[name][1], asking, "--ckpt-step 1 --load", folder)
    assert losses(resumed.log) == {step: losses(whole.log)[step] for step in (2, 3)}
    torch.testing.assert_close(resumed.results, whole.results, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["muP", "YaRN", "MLA", "caps", "Sinkhorn", "hybrid"])
def test_the_same_command_changes_no_option(runs, name, monkeypatch, data_flags):
    from megatron.training import arguments

    flags = words("launch", data_flags[4:], RUN, *MODELS[name])
    monkeypatch.setattr("sys.argv", flags)
    fresh = vars(arguments.validate_args(arguments.parse_args()))
    monkeypatch.setattr("sys.argv", words(flags, "--load", runs[name][0]))
    resumed = vars(arguments.validate_args(arguments.parse_args()))
    assert {x for x in OPTIONS if fresh.get(x) != resumed.get(x)} <= {"ffn_hidden_size"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rotary-base 10000", "has --rotary-base 50, and this run --rotary-base 10000."),
        ("--use-checkpoint-args --normalization LayerNorm", "this run --normalization LayerNorm."),
        ("--spec mindspeed_adapter.specs.llama_spec layer_spec", "has --spec"),
    ],
)
def test_a_flag_that_contradicts_the_checkpoint_is_named(train, runs, flags, message):
    with pytest.raises(RankFailed, match=f"{message}.*--override-checkpoint-args"):
        train(flags, "--load", runs["dense"][0])


@pytest.mark.parametrize(
    ("flag", "steps"),
    [
        ("--finetune --load", 3),
        ("--use-checkpoint-args --pretrained-checkpoint", 3),
        ("--override-checkpoint-args --ckpt-step 1 --load", 2),
    ],
)
def test_the_model_may_be_changed_on_purpose(train, runs, flag, steps):
    folder, whole = runs["dense"]
    log = train(MODELS["dense"][0], "--rotary-base 9", flag, folder).log
    assert log.count("The checkpoint has --rotary-base 50, and this run --rotary-base 9.") == 1
    assert len(losses(log)) == steps and losses(log)[3] != losses(whole.log)[3]


def test_adapters_resume_over_a_base_that_has_trained(train, runs, tmp_path):
    base, lora = runs["caps"][0], f"{MODELS['caps'][0]} --lora-target-modules linear_qkv"
    saving = ("--finetune --lora-ckpt-filter --save-interval 1 --exit-interval 2 --save", tmp_path)
    train(lora, *saving, "--load", base)
    assert list(losses(train(lora, "--load", base, "--lora-load", tmp_path).log)) == [3]


def test_the_load_refuses_what_could_not_be_read_beforehand(train, runs, monkeypatch):
    monkeypatch.setenv("GROUP_WORLD_SIZE", "2")
    flags = MODELS["Sinkhorn"][0].replace("--rotary-base 50", "--no-shared-storage")
    with pytest.raises(RankFailed, match="has --rotary-base 50, and this run --rotary-base 10000"):
        train(flags, "--load", runs["Sinkhorn"][0])


def taken(parser, saved, *flags):
    args = parser.parse_args(words(*flags))
    saved_model.take(args, saved)
    return args


def test_no_module_is_imported_because_a_checkpoint_names_it(parser):
    assert taken(parser, {"spec": ["elsewhere", "layer_spec"]}).spec is None


def test_mindspeeds_spellings_are_taken(parser):
    args = taken(parser, {"use_glm_rope": True, "partial_rotary_factor": 0.25, "rotary_percent": 1})
    assert (args.rotary_interleaved, args.rotary_percent) == (True, 0.25)
    theirs = {"multi_latent_attention": True, "position_embedding_type": "rope", "mscale": 9.0}
    theirs |= {"rope_scaling_type": "yarn", "rope_scaling_factor": 32, "rope_scaling_mscale": 0.5}
    args = taken(parser, theirs | {"rotary_scaling_factor": 40, "beta_fast": 2})
    assert (args.rotary_scaling_factor, args.mscale, args.yarn_beta_fast) == (32, 0.5, 2)
    assert taken(parser, theirs | {"rope_scaling_type": None}).rotary_scaling_factor == 1


def test_a_converters_defaults_contradict_nothing(parser):
    args = parser.parse_args(["--rotary-base", "500"])
    saved_model.compare(args, {"rotary_base": 10000, "consumed_train_samples": 0}, True)
    with pytest.raises(AdapterError, match="--scale-emb 12"):
        saved_model.compare(args, {"scale_emb": 12, "consumed_train_samples": 8}, True)
