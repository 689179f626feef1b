"""A checkpoint that is damaged, absent or another model's ends the job with one message."""

import os
import shutil

import pytest

from mindspeed_adapter.checkpoints.folder import TRACKER
from mindspeed_adapter.data.disk import set_aside
from tests.checkpoints.jobs import DISTRIBUTED

ARGUMENTS = "--use-checkpoint-args"  # It reads the checkpoint before the ranks meet.


@pytest.fixture(scope="module")
def saved(train, tmp_path_factory):
    """A folder for each format, with iteration 2."""
    root = tmp_path_factory.mktemp("saved")
    for name in ("torch", "torch_dist"):
        flags = f"--ckpt-format {name} --save-interval 2 --exit-interval 2"
        train(1, DISTRIBUTED, flags, "--save", root / name)
    return root


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("torch", "mp_rank_00/model_optim_rng.pt"),
        ("torch", "mp_rank_00/distrib_optim.pt"),
        ("torch_dist", "__0_0.distcp"),
        ("torch_dist", ".metadata"),
        ("torch_dist", "metadata.json"),
    ],
)
@pytest.mark.parametrize("flag", ["", ARGUMENTS])
def test_a_truncated_file_is_named(train, saved, tmp_path, format, name, flag):
    folder = shutil.copytree(saved / format, tmp_path / "copy")
    path = folder / "iter_0000002" / name
    os.truncate(path, path.stat().st_size - 9)
    error = train.error(1, DISTRIBUTED, flag, "--load", folder)
    assert str(path) in error
    assert "truncated" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--qk-layernorm", "Missing: decoder.layers.self_attention.k_layernorm.weight"),
        ("--qk-layernorm --dist-ckpt-strictness ignore_all", "Missing: decoder.layers.self_att"),
        ("--num-layers 1", "is (2, 96, 32) and the model's is (1, 96, 32)"),
        ("--num-attention-heads 2", "num_attention_heads value from checkpoint (4)"),
    ],
)
def test_torch_dist_must_fit_the_model(train, saved, flags, message):
    loading = ["--no-load-optim", "--override-checkpoint-args", "--load", saved / "torch_dist"]
    assert message in train.error(1, flags, loading)


def test_an_unused_torch_dist_weight_is_refused(train, tmp_path):
    train(1, "--add-qkv-bias --save-interval 2 --exit-interval 2 --save", tmp_path)
    error = train.error(1, "--finetune --load", tmp_path)
    assert "Unused: decoder.layers.self_attention.linear_qkv.bias." in error


def test_a_larger_vocabulary_is_reported(train, saved):
    flags = "--tokenizer-type NullTokenizer --vocab-size 600 --finetune --load"
    assert "has 512 rows" in train(1, flags, saved / "torch_dist").log


def test_either_format_loads_whatever_the_flag_says(train, saved):
    one = train(1, DISTRIBUTED, "--ckpt-format torch --load", saved / "torch_dist")
    other = train(1, DISTRIBUTED, "--ckpt-format torch_dist --load", saved / "torch")
    assert list(one.losses) == [3, 4]
    assert one.losses == other.losses


def test_no_checkpoint_is_a_first_launch_unless_one_was_meant(train, saved, tmp_path):
    same = ["--load", tmp_path / "new", "--save", tmp_path / "new", "--save-interval", 9]
    assert list(train(1, same).losses) == [1, 2, 3, 4]
    assert "would start from random weights" in train.error(1, "--finetune --load", tmp_path)
    assert "Pass the folder above" in train.error(1, "--load", saved / "torch/iter_0000002")


@pytest.mark.parametrize("flag", ["", ARGUMENTS])
def test_a_tracker_must_name_a_checkpoint(train, tmp_path, flag):
    (tmp_path / TRACKER).write_text("")
    assert f"{TRACKER} holds ''" in train.error(1, flag, "--load", tmp_path)
    (tmp_path / TRACKER).write_text("7")
    assert "iter_0000007 is missing" in train.error(1, flag, "--load", tmp_path)
    (tmp_path / "iter_0000007").mkdir()
    assert "iter_0000007 is missing or empty" in train.error(1, flag, "--load", tmp_path)


def test_reading_the_arguments_names_a_shard_that_lost_them(train, saved, tmp_path):
    folder = shutil.copytree(saved / "torch_dist", tmp_path / "copy")
    for shard in folder.glob("*/*.distcp"):
        os.truncate(shard, 100)
    assert "__0_0.distcp is truncated" in train.error(1, ARGUMENTS, "--load", folder)


@pytest.mark.parametrize("flag", ["", ARGUMENTS])
def test_a_folder_that_a_killed_job_had_set_aside_loads(train, saved, tmp_path, flag):
    root = shutil.copytree(saved / "torch_dist", tmp_path / "copy")
    (root / "iter_0000002").rename(set_aside(root / "iter_0000002"))
    assert list(train(1, DISTRIBUTED, flag, "--load", root).losses) == [3, 4]


def test_flags_that_cannot_save_are_refused_at_the_start(train, tmp_path):
    (tmp_path / "file").touch()
    flags = "--async-save --ckpt-format torch --save-interval 1 --save"
    error = train.error(1, flags, tmp_path / "file/below")
    assert "--async-save cannot write --ckpt-format torch" in error
    assert "is not a writable folder" in error


def test_checkpoint_arguments_restore_a_dense_models_settings(train, tmp_path):
    model = "--norm-epsilon 0.01 --window-size 3,0 --rope-scaling-type llama3"
    model += " --rope-scaling-factor 4 --original-max-position-embeddings 8 --init-method-std 0.2"
    whole = train(1, model, "--save-interval 2 --save", tmp_path)
    resumed = train(1, "--use-checkpoint-args --ckpt-step 2 --load", tmp_path)
    assert resumed.losses == {step: whole.losses[step] for step in (3, 4)}


def test_groups_that_differ_only_in_their_rates_pair_up_in_any_order():
    from mindspeed_adapter.checkpoints.resume import agree_on_rates

    own = [{"wd_mult": 1.0, "max_lr": rate} for rate in (2e-5, 5e-4)]
    agree_on_rates(own, saved := [dict(group) for group in reversed(own)])
    assert saved == own[::-1]
