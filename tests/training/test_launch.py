"""The launcher, on real text."""

import re
import shutil

import pytest

from mindspeed_adapter import cli
from tests.support.layouts import PP2, TP2
from tests.support.python import write_files
from tests.support.training import LLAMA, ROOT, TINY, losses, pretrain, torchrun, words

LAUNCHER = "-m mindspeed_adapter.pretrain_gpt"


@pytest.mark.parametrize("impl", ["local", "transformer_engine"])
def test_megatrons_defaults_train_alike_on_one_rank_and_two(data_flags, impl):
    """LayerNorm, GELU, biases and learned positions, with every default fusion flag left on."""
    flags = [TINY, data_flags, "--hidden-dropout 0 --attention-dropout 0 --use-cpu-initialization"]
    flags += [f"--transformer-impl {impl} --train-iters 6"]
    one = losses(pretrain(1, *flags))
    two = losses(pretrain(2, *flags, TP2, "--sequence-parallel --recompute-activation-function"))
    assert one[6] < one[1] - 0.2
    assert two == pytest.approx(one, abs=1e-5)


def test_the_local_layers_keep_the_qk_l2_norm(data_flags):
    flags = [TINY, LLAMA, data_flags, "--transformer-impl local --init-method-std 0.3"]
    normed = losses(pretrain(1, *flags, "--qk-l2-norm"))
    assert normed != pytest.approx(losses(pretrain(1, *flags)), abs=1e-3)


@pytest.mark.releases
def test_recomputation_replays_dropout(data_flags):
    flags = [TINY, data_flags, TP2]
    kept = losses(pretrain(2, *flags))
    full = "--recompute-granularity full --recompute-method block --recompute-num-layers 1"
    assert losses(pretrain(2, *flags, full, "--recompute-norm")) == kept
    assert losses(pretrain(2, *flags, "--attention-dropout 0")) != kept


def test_each_log_line_shows_its_own_step(data_flags, tmp_path):
    flags = [TINY, LLAMA, data_flags, "--train-iters 4 --check-for-spiky-loss"]
    flags += ["--data-cache-path", tmp_path]  # Another test's indices would add lines to the log.
    log = pretrain(1, *flags)
    each, pairs = losses(log), losses(pretrain(1, *flags, "--log-interval 2"))
    assert pairs[2] == pytest.approx((each[1] + each[2]) / 2, abs=2e-6)
    assert abs(each[2] - each[1]) > 0.01
    assert re.search(
        r"platform: cpu over gloo.*\n.*patches.*\n.*features: .*use-fused-rmsnorm", log
    )
    assert not re.search("Apex|Transformer Engine|CUDA_DEVICE|CPU RNG|Warning", log)
    assert len(log.splitlines()) < 200


def test_default_arguments_are_printed_only_at_the_debug_level(data_flags):
    flags = [TINY, LLAMA, data_flags, "--train-iters 1"]
    assert "exit_interval ..." in pretrain(1, *flags, "--logging-level 10")
    short = pretrain(1, *flags, "--logging-level 20")
    assert "world_size ..." in short
    assert "exit_interval ..." not in short and "consumed_train_samples ..." not in short


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [
        (1, "--split 100,0,0"),
        (2, f"--split 100,0,0 {PP2} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"),
        (2, f"--split 9998,1,1 {TP2}"),
    ],
)
def test_an_empty_split_skips_evaluation_with_a_notice(data_flags, world_size, flags):
    log = pretrain(world_size, TINY, data_flags, "--eval-iters 10 --eval-interval 2", flags)
    assert len(losses(log)) == 3 and "validation loss" not in log
    assert log.count("the validation split is empty") == log.count("the test split is empty") == 1


@pytest.mark.releases
def test_evaluation_runs_on_a_blend_with_its_own_batch_size(corpus, data_flags):
    prefix = corpus / "text_text_document"
    flags = f"{TP2} --eval-iters 2 --eval-micro-batch-size 1 --num-workers 1"
    log = pretrain(2, TINY, data_flags, "--data-path", [1, prefix, 2, prefix], flags)
    assert "validation loss at iteration 3" in log


def test_documents_are_kept_apart_as_in_megatrons_own_attention(corpus, data_flags, tmp_path):
    lines = [f"Line {number} is short." for number in range(200)]
    (tmp_path / "short.txt").write_text("\n".join(lines))
    prepare = ["--input", tmp_path / "short.txt", "--output-prefix", tmp_path / "short"]
    assert cli.main(words("preprocess --append-eod", prepare, data_flags[:4])) == 0
    flags = [TINY, LLAMA, data_flags, TP2, "--data-path", tmp_path / "short_text_document"]
    apart = losses(pretrain(2, *flags, "--reset-attention-mask"))
    unfused = losses(pretrain(2, *flags, "--reset-attention-mask --no-use-flash-attn"))
    assert apart == pytest.approx(unfused, abs=1e-5)
    assert apart != pytest.approx(losses(pretrain(2, *flags)), abs=1e-4)


@pytest.mark.releases
def test_experts_and_token_prediction_build_without_transformer_engine():
    flags = "--mock-data --tokenizer-type NullTokenizer --vocab-size 100 --num-experts 2"
    flags += " --moe-router-topk 2 --mtp-num-layers 1 --add-qkv-bias"
    fused = losses(pretrain(1, TINY, LLAMA, flags, "--recompute-activation-function"))
    assert fused == pytest.approx(losses(pretrain(1, TINY, LLAMA, flags, "--no-use-fused-swiglu")))


@pytest.fixture
def nodes(corpus, tmp_path):
    """Two nodes' folders, each with its own copy of the data under the same relative paths."""
    for name in "ab":
        (tmp_path / name).mkdir()
        for file in ("tokenizer.model", "text_text_document.bin", "text_text_document.idx"):
            shutil.copy(corpus / file, tmp_path / name)
    return tmp_path / "a", tmp_path / "b"


LOCAL_DATA = """
    --tokenizer-type GPTSentencePieceTokenizer --tokenizer-model tokenizer.model
    --data-path text_text_document --split 90,10,0 --no-shared-storage
"""


@pytest.mark.slow
def test_two_nodes_without_shared_storage(nodes, data_flags):
    # The second node's first rank is a middle stage, which builds no dataset.
    flags = [TINY, LLAMA, "--pipeline-model-parallel-size 4 --num-layers 4"]
    done = torchrun(2, ROOT / "examples/pretrain_gpt.py", *flags, LOCAL_DATA, folders=nodes)
    assert [node.returncode for node in done] == [0, 0], done[0].stdout + done[1].stdout
    assert losses(done[1].stdout) == losses(pretrain(4, *flags, data_flags))
    assert all(list(folder.glob("text_text_document/cache/*/*.npy")) for folder in nodes)


@pytest.mark.ci
def test_a_file_missing_on_one_node_ends_both(nodes):
    (nodes[1] / "text_text_document.idx").unlink()
    for node in torchrun(1, LAUNCHER, TINY, LOCAL_DATA, folders=nodes, timeout=150):
        assert node.returncode != 0
        assert "The data file text_text_document.idx does not exist" in node.stdout


def test_run_gives_an_unmodified_script_the_patches(tmp_path, capsys, monkeypatch):
    script = "import sys, torch, beside\nprint(__name__, sys.argv[1:], torch.ones(1).cuda().device)"
    write_files(tmp_path, {"script.py": script, "beside.py": ""})
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(ROOT)
    assert cli.main(["run", str(tmp_path / "script.py"), "--help", "--lr", "1"]) == 0
    assert capsys.readouterr().out == "__main__ ['--help', '--lr', '1'] cpu\n"
    assert cli.main(["run", str(tmp_path / "missing.py")]) == 1
