"""Qwen3.5, GPT-OSS, GLM-5 and DeepSeek-V4 beyond one pass: files, packs, LoRA and prediction."""

import functools
import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl import options
from mindspeed_adapter.rl.objective import Trajectory
from mindspeed_adapter.rl.trainer import Trainer
from mindspeed_adapter.rl.weights import Publisher
from tests.hf import models, moe_models
from tests.hf.models import NO_TEXT, command, edit_config, edit_tensors, saving, tensors
from tests.hf.moe_models import FROZEN_BIAS, HIDDEN, TEXT
from tests.support import recent
from tests.support.layouts import BOTH, CP2, FULL, PP2, SP2
from tests.support.ranks import run_ranks
from tests.support.rl import rl_flags
from tests.support.training import words
from tests.tuning.test_lora_weights import EVERY_STEP, LORA, assert_exports

WHOLE_EXPERTS = f"{SP2} --expert-tensor-parallel-size 1"
# The one layer of a model that stands for the prediction layer.
PREDICTING = {
    "qwen3_5_moe_text": {"layer_types": ["full_attention"], "rope_parameters": recent.ROPE},
    "qwen3_next": {"layer_types": ["full_attention"], "mlp_only_layers": []},
    "glm_moe_dsa": {"indexer_types": ["full"], "first_k_dense_replace": 0},
    "deepseek_v4": {"compress_ratios": [0], "num_hash_layers": 0},
}


def drawn(kind, **entries):
    model = recent.build(kind, **entries)
    for name, x in model.state_dict().items():
        if x.is_floating_point():
            x.normal_(float("norm" in name and bool(x.all())), 0.1)
        else:
            x.copy_(torch.rand(len(x), 8).topk(x.shape[1]).indices)
    return model


def written(kind, model):
    folder = Path(tempfile.mkdtemp(dir=moe_models.SCRATCH.name))
    recent.publish(kind, model, folder)
    return folder


@functools.cache
@torch.no_grad()
def with_prediction_layer(kind):
    """A folder laid out as the published one, and the loss two tokens ahead, by its formula."""
    torch.manual_seed(2)
    same = {name: x for name, x in PREDICTING[kind].items() if name == "rope_parameters"}
    model, extra = drawn(kind, **same), drawn(kind, num_hidden_layers=1, **PREDICTING[kind])
    folder, own = written(kind, model), tensors(written(kind, extra))
    enorm, hnorm = torch.randn(2, HIDDEN) / 4 + ("qwen" not in kind)
    weight, body, seen = torch.randn(HIDDEN, 2 * HIDDEN) / 8, model.model, []

    def norm(x, gain):
        return F.rms_norm(x, (HIDDEN,), gain + ("qwen" in kind), model.config.rms_norm_eps)

    last = getattr(body, "hc_head", model.lm_head)
    last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(TEXT[:, :-1])
    embedded = norm(body.embed_tokens(F.pad(TEXT[:, 1:-1], (0, 1))), enorm) @ weight[:, :HIDDEN].T
    hidden = norm(seen[0], hnorm) @ weight[:, HIDDEN:].T
    hidden = hidden + (embedded[:, :, None] if hidden.dim() == 4 else embedded)
    extra.model.layers[0].register_forward_pre_hook(lambda _, inputs: (hidden, *inputs[1:]))
    logits = model.lm_head(extra.model(inputs_embeds=embedded).last_hidden_state)
    loss = F.cross_entropy(logits[:, :-1].mT, TEXT[:, 2:]).item()

    own = {name.removeprefix("model."): x for name, x in own.items()}
    own = {name: x for name, x in own.items() if not re.match("embed|(lm_)?head", name)}
    added = {
        "enorm": enorm,
        "hnorm": hnorm,
        "eh_proj": weight,
        "shared_head.norm": own["norm.weight"],
    }
    if "qwen" in kind:
        added = {"pre_fc_norm_embedding": enorm, "pre_fc_norm_hidden": hnorm, "fc": weight}
        prefix, inner = "mtp.", "layers.0."
    elif kind == "deepseek_v4":
        added = {
            "enorm": enorm,
            "hnorm": hnorm,
            "e_proj": weight[:, :HIDDEN],
            "h_proj": weight[:, HIDDEN:],
        }
        prefix, inner = "mtp.0.", ""
    else:
        prefix, inner = "model.layers.4.", ""
        del own["norm.weight"]
    own = {name.replace("layers.0.", inner): x for name, x in own.items()}
    own |= {f"{name}.weight": x.contiguous() for name, x in added.items()}
    edit_tensors(folder, {prefix + name: x for name, x in own.items()})
    edit_config(folder, num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    return folder, loss


@pytest.mark.parametrize(
    ("kind", "layout", "form"),
    [
        pytest.param("qwen3_next", BOTH, "torch", marks=pytest.mark.releases),
        pytest.param("qwen3_5_moe_text", PP2, "torch_dist", marks=pytest.mark.slow),
        ("glm_moe_dsa", f"{BOTH} {FULL}", "torch_dist"),
        pytest.param("deepseek_v4", f"{BOTH} {FULL}", "torch", marks=pytest.mark.releases),
        pytest.param("deepseek_v4", PP2, "torch_dist", marks=pytest.mark.slow),
    ],
)
def test_it_predicts_by_the_formula_and_comes_back_unchanged(kind, layout, form, tmp_path):
    (source, loss), (imported, saved, out) = (
        with_prediction_layer(kind),
        (tmp_path / x for x in "abc"),
    )
    assert command("import-hf", source, imported, "--mtp-num-layers 1") == 0
    flags = words(models.RUN, "--use-checkpoint-args --load", imported, NO_TEXT, FROZEN_BIAS)
    run = run_ranks(2, models.train_on, TEXT, words(flags, layout, saving(saved, form)))
    models.assert_close(run.results[-1], models.their_losses(source, TEXT, use_cache=False))
    assert float(re.search(r"mtp_1 loss: (\S+)", run.log)[1]) == pytest.approx(loss, abs=1e-5)
    assert command("export-hf", saved, out) == 0
    models.assert_identical(tensors(out), tensors(source))


def test_vision_weights_and_stacked_experts_come_back_unchanged(tmp_path):
    source, imported, saved, out = (tmp_path / x for x in "abcd")
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    text = recent.build("qwen3_5_moe_text").config.to_dict()
    text["mtp_num_hidden_layers"] = 1  # The run has none, so the export writes a new config.
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).bfloat16()
    config.architectures = [type(model).__name__]
    config.save_pretrained(source)
    save_file(model.state_dict(), source / "model.safetensors")
    (source / "preprocessor_config.json").write_text("{}")
    wanted = tensors(source)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in wanted
    assert command("import-hf", source, imported) == 0
    flags = ("--use-checkpoint-args --load", imported, NO_TEXT, BOTH, saving(saved))
    with torch.no_grad():
        logits = model.float()(TEXT[:, :-1]).logits
    theirs = F.cross_entropy(logits.mT, TEXT[:, 1:], reduction="none")
    models.assert_close(models.our_losses(2, *flags, tokens=TEXT), theirs)
    assert command("export-hf", saved, out) == 0
    models.assert_identical(tensors(out), wanted)
    assert (out / "preprocessor_config.json").exists()
    written = AutoModelForImageTextToText.from_pretrained(out).config.text_config
    assert text["rope_parameters"].items() <= written.rope_parameters.items()
    source.rename(tmp_path / "gone")
    assert command("export-hf", imported, tmp_path / "again") == 0
    models.assert_identical(tensors(tmp_path / "again"), wanted)


def fp4(*shape):
    """Random blocks of 32 values, their factors, and what transformers makes of them."""
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v4"])
def test_fp4_experts_are_read(kind, tmp_path):
    torch.manual_seed(0)
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 64)
    source = written(kind, drawn(kind, **sizes))
    wanted, changes = tensors(source), {}
    for name, x in wanted.items():
        if name.endswith("_proj"):
            *stored, wanted[name] = fp4(*x.mT.shape)
            changes |= {name: None, f"{name}_blocks": stored[0], f"{name}_scales": stored[1]}
        elif re.search(r"\.experts\.\d", name):
            blocks, scales, whole = fp4(1, *x.shape)
            wanted[name], changes[name] = whole[0].T, blocks[0].flatten(1).view(torch.int8)
            changes[name.replace("weight", "scale")] = scales[0].view(torch.float8_e8m0fnu)
    edit_tensors(source, changes)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_config(
        source,
        dtype="float32",
        quantization_config={"quant_method": "mxfp4"} if kind == "gpt_oss" else fp8,
    )
    layout = words(WHOLE_EXPERTS, FROZEN_BIAS, saving(tmp_path / "ckpt"))
    ours = models.our_losses(2, "--hf-model", source, NO_TEXT, layout, tokens=TEXT)
    out = tmp_path / "out"
    assert command("export-hf", tmp_path / "ckpt", out) == 0
    torch.testing.assert_close(tensors(out), wanted, atol=0, rtol=0)
    models.assert_close(ours, models.their_losses(out, TEXT))


LENGTHS = (13, 2, 23, 7, 18)


def packed_and_apart(flags):
    """On each rank: a pack's log-probabilities, the worst gradient, and the weights to send."""
    trainer = Trainer(args := options.parse(flags))
    samples = [
        Trajectory(TEXT[n % 4, :x].tolist(), 1, None, n - 1.5) for n, x in enumerate(LENGTHS)
    ]
    old, gradients = trainer.log_probabilities([samples]), []
    for packs in ([samples], [[sample] for sample in samples]):
        trainer.model[0].zero_grad_buffer()
        trainer.backward(packs, old, {})
        learning = (x for x in trainer.model[0].parameters() if x.requires_grad)
        gradients.append([x.main_grad.clone() for x in learning])
    worst = max(
        (a - b).abs().max() / b.abs().max().clamp(1e-4) for a, b in zip(*gradients, strict=True)
    )
    published = {name: x.clone() for name, x in Publisher(args, trainer.model).tensors()}
    return [old[id(sample)] for sample in samples], worst, published


@pytest.mark.parametrize(
    ("kind", "ranks", "layout"),
    [
        ("qwen3_next", 3, "--context-parallel-size 3"),
        ("gpt_oss", 2, CP2),
        ("glm_moe_dsa", 4, f"{WHOLE_EXPERTS} {CP2}"),
        ("deepseek_v4", 4, f"{WHOLE_EXPERTS} {CP2}"),
    ],
)
def test_packed_documents_equal_one_call_each_and_rl_sends_every_weight(kind, ranks, layout):
    folder = recent.trained(kind)[0]
    flags = rl_flags(
        folder,
        ranks,
        layout,
        NO_TEXT,
        FROZEN_BIAS,
        "--fp32 --use-dynamic-batch-size --max-tokens-per-gpu 99",
    )
    results = run_ranks(ranks, packed_and_apart, flags).results
    for number, (ours, length) in enumerate(zip(results[0][0], LENGTHS, strict=True)):
        models.assert_close(-ours, models.their_losses(folder, TEXT[number % 4, :length][None])[0])
    assert max(worst for _, worst, _ in results) < 2e-5
    models.assert_identical({n: x.contiguous() for n, x in results[0][2].items()}, tensors(folder))


@pytest.mark.parametrize(
    ("kind", "targets", "has_adapter"),
    [
        ("qwen3_5_text", "linear_qkv in_proj out_proj linear_fc1", True),
        ("glm_moe_dsa", "linear_qkv linear_q_up_proj linear_kv_up_proj linear_proj", True),
        ("deepseek_v4", "linear_q_up_proj linear_kv_proj linear_proj linear_fc2", False),
        pytest.param("gpt_oss", "linear_qkv linear_proj", True, marks=pytest.mark.slow),
    ],
)
def test_lora_trains_and_exports(kind, targets, has_adapter, tmp_path):
    base = recent.trained(kind)[0]
    flags = words("--hf-model", base, LORA, targets, WHOLE_EXPERTS, FULL, EVERY_STEP)
    ours = models.our_losses(2, saving(tmp_path / "ckpt"), flags, tokens=TEXT)
    assert_exports(base, tmp_path, ours, TEXT, has_adapter)
    if not has_adapter:
        assert command("export-hf", tmp_path / "ckpt", tmp_path / "adapter", "--adapter") != 0


@pytest.mark.parametrize("kind", recent.CONFIGS)
def test_a_config_is_written_from_the_options_alone(kind):
    from mindspeed_adapter.hf.config import read_config, write_config
    from mindspeed_adapter.models.describe import describe

    entries = json.loads(recent.build(kind).config.to_json_string())
    family, found = read_config(entries)
    assert write_config(describe(found), {})[0] is family


def test_the_first_layer_alone_loads():
    folder = written("glm_moe_dsa", drawn("glm_moe_dsa", first_k_dense_replace=0))
    ours = models.our_losses(1, "--hf-model", folder, NO_TEXT, "--num-layers 1", tokens=TEXT)
    config = AutoConfig.from_pretrained(folder)
    config.num_hidden_layers = 1
    models.assert_close(ours, models.their_losses(folder, TEXT, config=config))


def refusals(cases):
    found = []
    for flags in cases:
        with pytest.raises(AdapterError) as error:
            models.train_on(TEXT, words(models.RUN, NO_TEXT, flags))
        found.append(str(error.value))
    return found


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("glm_moe_dsa", f"{PP2} --decoder-first-pipeline-num-layers 1", "layers among: 0, 2"),
        ("glm_moe_dsa", "--attention-dropout 0.1", "needs --attention-dropout 0"),
        ("glm_moe_dsa", "--dsa-indexer-k-norm-fp32", "does not follow --dsa-indexer-k-norm-fp32"),
        ("deepseek_v4", "--hc-eps 0", "a positive --hc-eps"),
        ("deepseek_v4", "--mtp-spec mine layer_spec", "Remove --mtp-spec"),
        ("qwen3_next", "--o-groups 2", "--o-groups would have no effect"),
    ],
)
def test_what_cannot_work_is_refused_by_name(kind, flags, message):
    given = words("--hf-model", recent.trained(kind)[0], flags)
    for (error,) in run_ranks(1 + (PP2 in flags), refusals, [given]).results:
        assert message in error
