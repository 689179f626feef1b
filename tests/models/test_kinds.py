"""The families of `tests.support.kinds`: their files, their scripts' flags, and the NPU lane."""

import json
import re
import shutil
from argparse import Namespace
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.config import read_config, write_config
from mindspeed_adapter.hf.notices import notices
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.models.config import differences
from mindspeed_adapter.models.describe import describe
from tests.hf import models
from tests.hf.models import NO_TEXT, command, edit_config, edit_tensors, saving, tensors
from tests.hf.moe_models import FROZEN_BIAS, TEXT
from tests.npu.jobs import CHEAP, FP16, assert_as_on_the_cpu
from tests.planner.runs import plans
from tests.schedules.test_parity import longer, match
from tests.support import kinds, parity, recent
from tests.support.layouts import BOTH, EP2, FULL, GROUPED, PP2, SP2
from tests.support.npu import run_on_npu
from tests.support.ranks import run_ranks
from tests.support.training import TINY, logged_flops, try_each, words
from tests.tuning.test_lora_weights import EVERY_STEP, LORA, assert_exports

SPEC = "--spec mindspeed_llm.tasks.models.spec"
BALANCING = "--moe-router-load-balancing-type"


def each(kinds_, *quick):
    return [pytest.param(x, marks=[pytest.mark.slow] * (x not in quick)) for x in kinds_]


def source_of(kind):
    return kinds.trained(kind)[0]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def split(kind):
    return BOTH if Source(str(source_of(kind))).options["num_experts"] else SP2


@pytest.mark.parametrize("form", each(("torch", "torch_dist"), "torch"))
@pytest.mark.parametrize("kind", each(kinds.CONFIGS, "longcat_flash", "bailing_moe", "nemotron_h"))
def test_it_comes_back_unchanged(kind, form, tmp_path):
    (source, expected), (imported, saved, out) = kinds.trained(kind), (tmp_path / x for x in "abc")
    text = torch.stack([torch.cat((x["tokens"][:1], x["labels"])) for x in expected.samples[:4]])
    assert command("import-hf", source, imported) == 0
    flags = words("--use-checkpoint-args --load", imported, NO_TEXT, FROZEN_BIAS)
    flags += words(split(kind) if form == "torch" else PP2, "--seq-length", kinds.LENGTH)
    ours = models.our_losses(2, flags, saving(saved, form), tokens=text)
    models.assert_close(ours, expected.losses[:4])
    assert command("export-hf", saved, out) == 0
    models.assert_identical(tensors(out), tensors(source))
    assert config_of(source).items() <= config_of(out).items()
    assert {x.name for x in out.glob("*.py")} == {x.name for x in source.glob("*.py")}


@pytest.mark.parametrize("kind", kinds.CONFIGS)
def test_a_config_written_from_the_options_is_the_same_model(kind, tmp_path):
    torch.manual_seed(0)
    kinds.publish(kind, kinds.build(kind, initializer_range=0.2), source := tmp_path / "source")
    family, options = read_config(config_of(source))
    entries = family.to_hf(args := describe(options)) | {"pad_token_id": None}
    assert differences(args, read_config(entries)[1]) == []
    if kind not in kinds.STAND_INS:
        out = shutil.copytree(source, tmp_path / "out")
        (out / "config.json").write_text(json.dumps(entries))
        found, wanted = (
            models.their_losses(x, TEXT, use_cache=False, experts_implementation="eager")
            for x in (out, source)
        )
        assert torch.equal(found, wanted)


LLAMA = """
    --hidden-size 32 --ffn-hidden-size 40 --num-attention-heads 4 --normalization RMSNorm --swiglu
    --norm-epsilon 1e-6 --disable-bias-linear --untie-embeddings-and-output-weights --num-layers 2
    --position-embedding-type rope --rotary-base 100 --max-position-embeddings 512
"""
GQA = f"{LLAMA} --group-query-attention --num-query-groups 2"
MLA = f"""
    {LLAMA} --multi-latent-attention --qk-layernorm --kv-lora-rank 10 --qk-head-dim 6
    --qk-pos-emb-head-dim 12 --v-head-dim 8 --moe-ffn-hidden-size 12
"""
GLM = f"{GQA} --kv-channels 12 --add-qkv-bias --use-glm-rope --rotary-percent 0.5"
V2 = f"""{MLA} --num-experts 12 --moe-router-topk 4 --first-k-dense-replace 1 --moe-layer-freq -1
    --n-shared-experts 2 {SPEC}.deepseek_spec layer_spec"""
# As the scripts of MindSpeed-LLM and slime spell each model, idle flags included.
SCRIPTS = {
    "longcat_flash": f"""{MLA} {SPEC}.longcat_spec layer_spec --num-layers 4 --q-lora-rank 14
        --enable-mla-scale-q-lora --enable-mla-scale-kv-lora --num-experts 8 --num-zero-experts 5
        --moe-router-topk 3 {BALANCING} softmax_topk --moe-router-topk-scaling-factor 6
        --moe-aux-loss-coeff 0.3 --moe-router-enable-expert-bias --kv-channels 4""",
    "glm4": f"{GLM} {SPEC}.gemma2_spec layer_spec --post-norm",
    "glm4, slime": f"""{GLM} --spec slime_plugins.models.glm4 get_glm_spec
        --post-self-attn-layernorm --post-mlp-layernorm""",
    "deepseek_v2": f"""{V2} {kinds.BALANCING} --num-layers 4 --q-lora-rank 14
        --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 3""",
    "deepseek_v2, lite": f"""{V2} {BALANCING} pai_megatron_aux_loss --seq-aux --norm-topk-prob
        --moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 3
        --rope-scaling-type yarn --rope-scaling-factor 32 --beta-fast 1 --rope-scaling-mscale 1
        --rope-scaling-mscale-all-dim 1 --rope-scaling-original-max-position-embeddings 16""",
    "minimax_m2": f"""{GQA} {SPEC}.minimax_spec layer_spec --kv-channels 12 --qk-layernorm
        --q-lora-rank 6 --rotary-percent 0.5 --num-experts 8 --moe-router-topk 3
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias --norm-topk-prob
        --first-k-dense-replace -1 --moe-layer-freq -1""",
    "phi3": f"""{GQA} --rotary-percent 0.75 --window-size 8,0 --rope-scaling-type longrope
        --long-factor 1.1,3,7 --short-factor 1,1.2,1.5 --longrope-freqs-type outer
        --rope-scaling-original-max-position-embeddings {kinds.LENGTH - 1}""",
    "gemma3_text": f"""{re.sub("--(swiglu|untie)[a-z-]*", "", GQA)} {SPEC}.gemma2_spec layer_spec
        --num-layers 4 --kv-channels 12 --qk-layernorm --gelu-tanh --input-embeds-norm
        --add-rmsnorm-offset --query-pre-attn-scalar 3 --window-size 4,0 --window-attn-skip-freq 3
        --window-rotary-base 7 --rotary-seq-len-interpolation-factor 3""",
    "plm": f"""{re.sub("--(swiglu|untie|qk-layernorm|moe.*)[a-z-]*", "", MLA)}
        {SPEC}.plm_spec layer_spec --squared-relu --rope-scaling-type plm --fc-type up_down""",
}


@pytest.mark.parametrize(
    "name", each(SCRIPTS, "deepseek_v2, lite", "glm4, slime", "phi3", "gemma3_text")
)
def test_a_scripts_flags_are_the_model(name, tmp_path):
    kind = name.removesuffix(", slime")
    expected = replace(kinds.trained(kind)[1], is_loaded=False)
    parity.assert_parity(expected, 1, SCRIPTS[name], saving(tmp_path / "ckpt"))
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    family, options = read_config(config_of(tmp_path / "out"))
    assert family.model_type == kind.partition(",")[0]
    assert differences(describe(options), read_config(config_of(source_of(kind)))[1]) in (
        [],
        ["moe_router_dtype"],
    )


def test_a_frequency_of_minus_one_gives_every_layer_experts():
    source = source_of("qwen2_moe")
    flags = ("--hf-model", source, NO_TEXT, "--moe-layer-freq -1 --first-k-dense-replace -1")
    theirs = models.their_losses(source, TEXT, experts_implementation="eager")
    models.assert_close(models.our_losses(1, *flags, tokens=TEXT), theirs)


def test_qwen3_next_may_have_no_experts(tmp_path):
    source, saved, out = (tmp_path / x for x in "abc")
    torch.manual_seed(0)
    recent.build("qwen3_next", num_experts=0, initializer_range=0.1).save_pretrained(source)
    flags = ("--hf-model", source, NO_TEXT, "--max-position-embeddings 600", saving(saved))
    ours = models.our_losses(1, *flags, tokens=TEXT)
    assert command("export-hf", saved, out) == 0
    models.assert_identical(tensors(out), tensors(source))
    models.assert_close(ours, models.their_losses(out, TEXT, use_cache=False))


def test_a_softmax_routers_bias_follows_all_of_its_experts(tmp_path):
    source, counts = source_of("longcat_flash"), []
    model = AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")
    router = model.model.layers[0].mlp.router
    router.register_forward_hook(lambda *call: counts.append(call[2][2].flatten()))
    model(TEXT[:, :-1])
    load = counts[0].bincount(minlength=13).float()
    wanted = router.e_score_correction_bias + 0.5 * (load.mean() - load).sign()
    flags = ("--hf-model", source, NO_TEXT, BOTH, "--moe-router-bias-update-rate 0.5")
    models.our_losses(2, *flags, saving(tmp_path / "ckpt"), tokens=TEXT)
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    found = tensors(tmp_path / "out")["model.layers.0.mlp.router.e_score_correction_bias"]
    torch.testing.assert_close(found, wanted)


def test_deepseek_v2s_config_alone_scores_a_group_by_its_best_expert():
    """The parity test's balancing type would choose that too."""
    source = source_of("deepseek_v2")
    theirs = models.their_losses(source, TEXT, experts_implementation="eager")
    models.assert_close(models.our_losses(1, "--hf-model", source, NO_TEXT, tokens=TEXT), theirs)


def test_deepseek_v2s_losses_are_logged():
    flags = words(models.RUN, NO_TEXT, "--hf-model", source_of("deepseek_v2"), kinds.BALANCING)
    log = run_ranks(1, models.train_on, TEXT, flags).log
    for name in ("seq_load", "device", "comm"):  # Each is 1 under even routing.
        assert 0.8 < float(re.search(rf" {name}_balancing_loss: (\S+)", log)[1]) < 1.5


@pytest.mark.releases
def test_log_throughput_counts_longcats_matmuls():
    expected, count = kinds.reference("longcat_flash"), 0
    for name, x in expected.initial.items():
        if x.dim() == 2 and "router" not in name and "embedding" not in name:
            count += x.numel() * (3 / 13 if "local_experts" in name else 1)
    count += 8 * 4 * (6 + 12 + 8) * kinds.LENGTH / 2
    one = "--mock-data --train-iters 1 --micro-batch-size 1 --global-batch-size 1"
    (flops,) = run_ranks(1, logged_flops, words(parity.TRAINING, expected.flags, one)).results
    norms = 2 * 4 * (14 + 10)  # Megatron counts the first attention's latent norms too.
    assert flops / 3 / kinds.LENGTH == pytest.approx(2 * count + norms, abs=8)


def test_gemma_3s_vision_weights_come_back_unchanged(tmp_path):
    source, saved, out = (tmp_path / x for x in "abc")
    text = kinds.build("gemma3_text", initializer_range=0.2).config.to_dict()
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "image_size": 32}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text,
        vision_config=vision | {"num_attention_heads": 2},
        mm_tokens_per_image=4,
        initializer_range=0.2,
    )
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained(source)
    theirs = F.cross_entropy(model(TEXT[:, :-1]).logits.mT, TEXT[:, 1:], reduction="none")
    flags = ("--hf-model", source, NO_TEXT, "--max-position-embeddings 600", saving(saved))
    models.assert_close(models.our_losses(1, *flags, tokens=TEXT), theirs.detach())
    assert command("export-hf", saved, out) == 0
    models.assert_identical(tensors(out), tensors(source))
    written = AutoConfig.from_pretrained(out).text_config
    assert written.max_position_embeddings == 600
    assert written.rope_parameters == config.text_config.rope_parameters


@pytest.mark.parametrize(("kind", "mscale"), [("phi3", 1.5), ("phi3, short", 0.7)])
def test_the_length_chooses_longropes_mscale(kind, mscale, tmp_path):
    source, text = source_of(kind), TEXT[:, : kinds.LENGTH + 1]
    scaled = shutil.copytree(source, tmp_path / "scaled")
    rope = config_of(source)["rope_parameters"] | {"attention_factor": mscale}
    edit_config(scaled, rope_parameters=rope)
    flags = ("--hf-model", source, NO_TEXT, "--long-mscale 1.5 --short-mscale 0.7")
    ours = models.our_losses(1, *flags, "--seq-length", kinds.LENGTH, tokens=text)
    models.assert_close(ours, models.their_losses(scaled, text))


def test_dynamic_scaling_is_kept_for_the_export(tmp_path):
    source = models.save_model(tmp_path / "source")
    flags = ("--hf-model", source, NO_TEXT, "--dynamic-factor 2.5", saving(tmp_path / "ckpt"))
    ours = models.our_losses(1, *flags)
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert config_of(tmp_path / "out")["rope_scaling"] == {"rope_type": "dynamic", "factor": 2.5}
    models.assert_close(ours, models.their_losses(tmp_path / "out"))


@pytest.mark.parametrize(
    ("kind", "entries", "named"),
    [
        ("longcat_flash", {"mla_scale_q_lora": False}, "mla_scale_q_lora"),
        ("longcat_flash", {"zero_expert_type": "copy"}, "zero_expert_type"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("bailing_moe", {"score_function": "softmax"}, "score_function"),
        ("bailing_moe", {"norm_head": True}, "norm_head"),
        ("hy_v3", {"first_k_dense_replace": 2}, "first_k_dense_replace"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("seed_oss", {"attention_out_bias": True}, "attention_out_bias"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("nemotron_h", {"time_step_limit": [0.0, 1.0]}, "time_step_limit"),
        ("nemotron_h", {"attention_head_dim": 8}, "attention_head_dim"),
    ],
)
def test_an_entry_that_changes_the_model_is_refused(kind, entries, named):
    with pytest.raises(AdapterError, match=named):
        read_config(config_of(source_of(kind)) | entries)


def test_longcat_as_published_has_no_type_and_a_prediction_layer(tmp_path):
    folder = shutil.copytree(source_of("longcat_flash"), tmp_path / "source")
    code = {"AutoModelForCausalLM": "modeling_longcat_flash.LongcatFlashForCausalLM"}
    edit_config(folder, drop=["model_type"], auto_map=code)
    edit_tensors(folder, {"model.mtp.norm.weight": torch.ones(32)})
    (source := Source(str(folder))).open(args := describe(source.options))
    assert "1 tensors of multi-token prediction are dropped" in str([*notices(source, args)])


def test_an_export_of_nemotron_counts_no_prediction_layer(tmp_path):
    source, imported, out = (tmp_path / x for x in "abc")
    shutil.copytree(source_of("nemotron_h"), source)
    edit_config(source, num_nextn_predict_layers=1)
    edit_tensors(source, {"mtp.layers.0.enorm.weight": torch.ones(32)})
    assert command("import-hf", source, imported, "--mtp-num-layers 1") == 0
    flags = ("--hf-model", source, NO_TEXT, FROZEN_BIAS, saving(tmp_path / "ckpt"))
    models.our_losses(1, *flags, tokens=TEXT)
    for checkpoint in (imported, tmp_path / "ckpt"):
        folder = out / checkpoint.name
        assert command("export-hf", checkpoint, folder) == 0
        assert config_of(folder)["num_nextn_predict_layers"] == 0
        models.assert_identical(tensors(folder), tensors(source_of("nemotron_h")))


@pytest.mark.parametrize(
    ("kind", "assumed"),
    [
        ("plm", {"untie_embeddings_and_output_weights": False, "rotary_base": 100000}),
        ("bailing_moe", {"untie_embeddings_and_output_weights": True, "rotary_base": 600000}),
    ],
)
def test_an_absent_entry_has_the_default_of_the_models_own_code(kind, assumed):
    absent = ("tie_word_embeddings", "rope_theta", "hidden_act")
    entries = {name: x for name, x in config_of(source_of(kind)).items() if name not in absent}
    assert assumed.items() <= read_config(entries)[1].items()


@pytest.mark.parametrize(
    ("kind", "entries", "said"),
    [
        ("seed_oss", {}, ["residual_dropout 0.1 is not applied"]),
        ("seed_oss", {"residual_dropout": 0.0}, []),
        ("nemotron_h", {"residual_in_fp32": True}, ["sums its residuals in fp32"]),
        ("nemotron_h", {}, []),
    ],
)
def test_a_notice_follows_the_entry_or_its_default(kind, entries, said):
    family = read_config(config_of(source_of(kind)))[0]
    args = Namespace(hidden_dropout=0.0, bf16=True, fp32_residual_connection=False)
    assert all(x in y for x, y in zip(said, family.notices(entries, args), strict=True))


def test_a_flag_that_the_layers_would_not_read_is_refused(data_flags):
    experts = "--num-experts 2 --moe-ffn-hidden-size 8 --disable-bias-linear"
    stack = f"{experts} --hybrid-layer-pattern ME --mamba-num-groups 1 --mamba-head-dim 8"
    minimax = f"{experts} {SPEC}.minimax_spec layer_spec --qk-layernorm --normalization RMSNorm"
    causes = {
        f"{stack} --moe-layer-freq 2": "says which layers have experts",
        f"{stack} --first-k-dense-replace 1": "says which layers have experts",
        f"{stack} --moe-zero-memory level0 --moe-zero-memory-num-layers 1": "cannot count a",
        f"{minimax} --qk-l2-norm": "--qk-l2-norm",
    }
    (messages,) = run_ranks(1, try_each, words(TINY, data_flags), [*map(words, causes)]).results
    named = [x in str(text) for x, (_, text) in zip(causes.values(), messages, strict=True)]
    assert all(named), messages


def test_what_departs_from_transformers_is_said():
    family, options = read_config(entries := config_of(source_of("phi3")) | {"resid_pdrop": 0.1})
    args = Namespace(**options, hidden_dropout=0.0, seq_length=kinds.LENGTH)
    first, second = family.notices(entries, args)
    assert "resid_pdrop 0.1 is not applied" in first and "LongRoPE's long factors" in second


@pytest.mark.parametrize("kind", ["longcat_flash", "nemotron_h", "gemma3_text"])
def test_fewer_layers_are_written_over_the_sources(kind):
    source = config_of(source_of(kind))
    options = read_config(source)[1] | {"num_layers": 2}
    options["hybrid_layer_pattern"] = options["hybrid_layer_pattern"] and "ME"
    assert read_config(write_config(describe(options), source)[1])[1]["num_layers"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("recomputed", ["", FULL])
def test_longcat_beside_another_micro_batchs_backward(recomputed):
    layout = f"{PP2} {EP2} {GROUPED} --schedules-method dualpipev --moe-fb-overlap"
    source, expected = longer(kinds.trained, 20, kind="longcat_flash")
    seen, _ = match(expected, 4, "--hf-model", source, layout, recomputed)
    assert all(each["switches"] for each in seen)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longcat_flash", "gemma3_text", "phi3", "nemotron_h"])
def test_plan_runs_it(kind):
    flags = words(models.RUN, "--hf-model", source_of(kind), NO_TEXT, "--mock-data --bf16")
    assert plans((2, flags, split(kind)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["longcat_flash", "glm4", "phi3, short", "hy_v3", "minimax_m2", "nemotron_h, dense"]
)
def test_lora_exports_both_ways(kind, tmp_path):
    flags = words("--hf-model", source_of(kind), LORA, "all", split(kind))
    ours = models.our_losses(2, flags, saving(tmp_path / "ckpt"), EVERY_STEP, tokens=TEXT)
    has_adapter = kind not in ("hy_v3", "nemotron_h, dense")
    assert_exports(source_of(kind), tmp_path, ours, TEXT, has_adapter)
    assert has_adapter or command("export-hf", tmp_path / "ckpt", tmp_path / "x", "--adapter") == 1


@pytest.mark.parametrize("kind", each(kinds.CONFIGS, "longcat_flash"))
def test_it_trains_on_the_lane_as_on_the_cpu(kind, data_flags, tmp_path):
    torch.manual_seed(0)
    # Under Gemma's sharper scores, bf16 alone moves the second step's gradient norm by 2%.
    model = kinds.build(kind, vocab_size=512, initializer_range=0.05, query_pre_attn_scalar=12)
    kinds.publish(kind, model, tmp_path)
    flags = words(models.RUN, data_flags, "--hf-model", tmp_path, NO_TEXT, split(kind), CHEAP)
    # In bf16, rounding sends a token or two to other experts than on the CPU.
    flags += words(FP16 if split(kind) == BOTH else "--bf16", FULL * (kind == "glm4"))
    flags += words("--seq-length 16 --train-iters 2 --lr 1e-3")
    flags += words(kinds.BALANCING * (kind == "deepseek_v2"))
    assert_as_on_the_cpu(2, lambda _: flags, ["A2"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longcat_flash", "deepseek_v2", "bailing_moe"])
def test_the_routers_kernel_chooses_as_transformers_does(kind):
    lane = partial(run_on_npu, may_be_slow=True)  # Attention has no kernel for fp32.
    parity.assert_parity(kinds.reference(kind), 1, run=lane)
