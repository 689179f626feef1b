"""LoRA's checkpoints resume, and export as a PEFT adapter or merged."""

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM

from mindspeed_adapter.checkpoints.locate import read_index
from mindspeed_adapter.patching import wrap
from tests.hf import moe_models
from tests.hf.models import (
    NO_TEXT,
    RUN,
    TOKENS,
    assert_close,
    assert_identical,
    command,
    our_losses,
    saving,
    tensors,
    their_losses,
    train_on,
)
from tests.support.layouts import EP2, GROUPED, PP2, SP2, TP2
from tests.support.mamba import random_model
from tests.support.ranks import RankFailed, run_ranks
from tests.support.training import words
from tests.tuning.test_lora_parity import MLA

DENSE = "linear_qkv linear_proj linear_fc1 linear_fc2"
LORA = f"{NO_TEXT} --lora-r 4 --lora-alpha 6 --lr 0.02 --train-iters 3 --lora-target-modules"
FILTER = "--lora-ckpt-filter"
EVERY_STEP = "--save-interval 1"


def peft_losses(base, adapter, tokens):
    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    with torch.no_grad():
        logits = PeftModel.from_pretrained(model, adapter)(tokens[:, :-1]).logits
    return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")


def assert_exports(base, folder, ours, tokens=TOKENS, adapter=True):
    """`ours` are the third step's losses, so they are those of the second step's checkpoint."""
    step = folder / "ckpt/iter_0000002"
    assert (ours - their_losses(base, tokens)).abs().max() > 0.1
    assert command("export-hf", step, folder / "merged") == 0
    assert_close(ours, their_losses(folder / "merged", tokens))
    if adapter:
        assert command("export-hf", step, folder / "adapter", "--adapter") == 0
        assert_close(ours, peft_losses(base, folder / "adapter", tokens))


@pytest.mark.parametrize(
    ("layout", "form", "more"),
    [
        (SP2, "torch_dist", f"{FILTER} --use-distributed-optimizer"),
        (TP2, "torch", ""),
        (PP2, "torch", FILTER),
    ],
)
def test_it_exports_both_ways_and_the_same_command_resumes(model, tmp_path, layout, form, more):
    flags = words("--hf-model", model, LORA, DENSE, layout, more, saving(tmp_path / "ckpt", form))
    flags += words(EVERY_STEP, "--load", tmp_path / "ckpt")
    ours = our_losses(2, flags)
    assert_exports(model, tmp_path, ours)
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "first", "--adapter") == 0

    (tmp_path / "ckpt/latest_checkpointed_iteration.txt").write_text("1")
    assert torch.equal(our_losses(2, flags, "--finetune"), ours)
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "again", "--adapter") == 0
    assert_identical(tensors(tmp_path / "again"), tensors(tmp_path / "first"))


def test_frozen_weights_are_saved_only_if_asked_for(model, tmp_path):
    for name, more in (("default", ""), ("whole", "--no-lora-ckpt-filter")):
        our_losses(1, "--hf-model", model, LORA, DENSE, more, saving(tmp_path / name))
        keys = read_index(tmp_path / name / "iter_0000003").state_dict_metadata
        assert ("embedding.word_embeddings.weight" in keys) == bool(more)


def test_adapters_load_over_a_checkpoint_under_another_layout(model, tmp_path):
    assert command("import-hf", model, tmp_path / "base") == 0
    flags = words("--load", tmp_path / "base", "--use-checkpoint-args", LORA, DENSE)
    ours = our_losses(1, flags, FILTER, saving(tmp_path / "ckpt"), EVERY_STEP, "--async-save")
    keys = read_index(tmp_path / "ckpt/iter_0000002").state_dict_metadata
    assert all("lora" in key for key in keys if key.startswith(("decoder", "embedding")))
    assert_exports(model, tmp_path, ours)

    (tmp_path / "ckpt/latest_checkpointed_iteration.txt").write_text("2")
    flags += words("--lora-load", tmp_path / "ckpt", "--finetune --train-iters 1")
    assert_close(our_losses(4, flags, TP2, PP2), ours)
    with pytest.raises(RankFailed, match="was trained with --lora-alpha 6"):
        our_losses(1, flags, "--lora-alpha 8")
    with pytest.raises(RankFailed, match=r"Unused: .*linear_fc2.lora_A"):
        our_losses(1, flags, "--lora-target-modules linear_qkv linear_proj linear_fc1")
    with pytest.raises(RankFailed, match="no checkpoint with LoRA adapters"):
        our_losses(1, flags, "--lora-load", tmp_path / "base")
    assert command("export-hf", tmp_path / "base", tmp_path / "none", "--adapter") == 1


def test_adapters_remember_a_base_that_was_trained_further(model, tmp_path):
    our_losses(1, "--hf-model", model, NO_TEXT, "--lr 0.01", saving(tmp_path / "full"))
    flags = words("--hf-model", model, LORA, DENSE, FILTER, saving(tmp_path / "ckpt"), EVERY_STEP)
    ours = our_losses(1, flags, "--pretrained-checkpoint", tmp_path / "full")
    assert_exports(model, tmp_path, ours, adapter=False)
    resumed = words(flags, "--load", tmp_path / "ckpt")
    assert_close(our_losses(1, resumed, "--ckpt-step 2"), ours)

    assert command("export-hf", tmp_path / "full", tmp_path / "base") == 0
    (tmp_path / "full").rename(tmp_path / "moved")
    with pytest.raises(RankFailed, match="trained over other weights"):
        our_losses(1, resumed)
    step = tmp_path / "ckpt/iter_0000002"
    assert command("export-hf", step, tmp_path / "again", "--hf-model", tmp_path / "base") == 0
    assert_identical(tensors(tmp_path / "again"), tensors(tmp_path / "merged"))


def test_mindspeeds_adapter_names_load(model, tmp_path):
    flags = words("--hf-model", model, LORA, DENSE)
    ours = our_losses(1, flags, saving(tmp_path, "torch"), EVERY_STEP)
    path = tmp_path / "iter_0000002/mp_rank_00/model_optim_rng.pt"
    state, renamed = torch.load(path, weights_only=False)["model"], {}
    for key, x in state.items():
        stem, _, last = key.rpartition(".")
        name = f"{key}.default.weight" if "lora" in last else f"{stem}.base_layer.{last}"
        renamed[name if ".linear_" in key else key] = x
    torch.save({"model": renamed, "checkpoint_version": 3.0, "iteration": 2}, path)
    loading = words("--lora-load", tmp_path, "--ckpt-step 2 --finetune --train-iters 1")
    assert torch.equal(our_losses(1, flags, loading), ours)


@pytest.mark.parametrize(
    ("kind", "targets", "form", "more"),
    [
        (
            "deepseek, uncompressed queries",
            MLA.replace("linear_q_up_proj", ""),
            "torch_dist",
            GROUPED,
        ),
        ("mixtral", "linear_proj experts.linear_fc1", "torch", FILTER),
    ],
    ids=["deepseek", "mixtral"],
)
def test_mla_and_experts_export(tmp_path, kind, targets, form, more):
    base, text = moe_models.trained(kind)[0], TOKENS % moe_models.VOCAB
    flags = words(
        "--hf-model", base, LORA, targets, EP2, SP2, "--expert-tensor-parallel-size 1", more
    )
    ours = our_losses(2, flags, saving(tmp_path / "ckpt", form), EVERY_STEP, tokens=text)
    assert_exports(base, tmp_path, ours, text)


@pytest.mark.parametrize("targets", ["in_proj", "in_proj out_proj"])
def test_mamba_exports(tmp_path, capsys, targets):
    random_model(groups=2).save_pretrained(base := tmp_path / "base")
    ours = our_losses(
        2, "--hf-model", base, LORA, targets, TP2, saving(tmp_path / "ckpt"), EVERY_STEP
    )
    assert_exports(base, tmp_path, ours, adapter="out" not in targets)
    if "out" in targets:
        assert command("export-hf", tmp_path / "ckpt", tmp_path / "adapter", "--adapter") == 1
        assert "PEFT cannot adapt decoder.layers.0.mixer.out_proj" in capsys.readouterr().err


def held_by_the_optimizer(flags):
    found = {}

    @wrap("megatron.training.training:setup_model_and_optimizer", reason="A probe.")
    def look(original, *args, **kwargs):
        (chunk,), optimizer, _ = result = original(*args, **kwargs)
        found["adapters"] = sum(p.numel() for n, p in chunk.named_parameters() if "lora" in n)
        found["gradients"] = sum(buffer.grad_data.numel() for buffer in chunk.buffers)
        found["masters"] = sum(p.numel() for p in optimizer.get_parameters())
        return result

    train_on(TOKENS, flags)
    return found


def test_frozen_weights_have_no_gradient_buffer_or_master(model):
    flags = words(RUN, "--hf-model", model, LORA, "linear_fc2 --bf16 --reuse-fp32-param")
    (found,) = run_ranks(1, held_by_the_optimizer, flags).results
    assert set(found.values()) == {4 * 4 * (32 + 40)}


def test_a_target_that_matches_nothing_lists_the_names(model):
    names = "linear_fc1 linear_fc2 linear_proj linear_qkv"
    with pytest.raises(RankFailed, match=f"q_b_proj matches no layer. The model has: {names}"):
        our_losses(2, "--hf-model", model, LORA, "linear_fc1 q_b_proj", PP2)
