"""A real model, real nodes and large files."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.hf.models import (
    RUN,
    assert_identical,
    command,
    our_losses,
    saving,
    tensors,
    their_losses,
)
from tests.hf.rank_files import save_rank_files
from tests.support.ranks import run_ranks
from tests.support.tokenizers import sample_text
from tests.support.training import losses, pretrain, torchrun

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def smol():
    folder = Path(snapshot_download(SMOL))
    ids = AutoTokenizer.from_pretrained(folder).encode(sample_text()[0] + sample_text()[1][:2000])
    tokens = torch.tensor(ids[: 2 * 65]).view(2, 65)
    return folder, tokens, their_losses(folder, tokens)


@pytest.mark.parametrize(
    ("ranks", "layout", "form"),
    [
        (3, "--tensor-model-parallel-size 3", "torch_dist"),
        (2, "--pipeline-model-parallel-size 2", "torch"),
    ],
)
def test_smollm2_gives_transformers_loss_and_comes_back(smol, tmp_path, ranks, layout, form):
    folder, tokens, theirs = smol
    flags = f"--hf-model {SMOL} {layout} --seq-length 64 --global-batch-size 2 --no-save-optim"
    ours = our_losses(ranks, flags, saving(tmp_path / "ckpt", form), tokens=tokens)
    worst = (ours - theirs).abs().max()
    print(f"{layout}: {ours.mean():.6f} against {theirs.mean():.6f}, worst token {worst:.1e}")
    # The reference's softmax is float64. In float32, transformers' own loss is 2e-5 below it.
    assert worst < 1e-4
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert_identical(tensors(tmp_path / "out"), tensors(folder))
    shutil.rmtree(tmp_path)


def test_smollm2_learns_a_sentence_and_generates_it(smol, tmp_path):
    prompt, answer = "The adapter's mascot is", " a purple walrus named Tensor."
    (tmp_path / "text.jsonl").write_text(f"{json.dumps({'text': prompt + answer})}\n" * 40)
    paths = ["--input", tmp_path / "text.jsonl", "--output-prefix", tmp_path / "data"]
    assert command("preprocess", paths, "--append-eod --tokenizer-name-or-path", SMOL) == 0
    flags = f"{RUN} --hf-model {SMOL} --lr 2e-4 --train-iters 6 --global-batch-size 1 --split 1,0,0"
    data = ["--data-path", tmp_path / "data_text_document"]
    log = pretrain(1, flags, data, saving(tmp_path / "ckpt"), "--no-save-optim --seq-length 32")
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0

    def generate(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=10)
        return tokenizer.decode(ids[0])

    print(losses(log), before := generate(smol[0]), after := generate(tmp_path / "out"))
    assert answer in after and answer not in before
    shutil.rmtree(tmp_path)


def test_two_nodes_that_share_nothing(published, data_flags, tmp_path):
    nodes = [tmp_path / "a", tmp_path / "b"]
    for node in nodes:
        shutil.copytree(published("llama3"), node / "model")
    data = " ".join(map(str, data_flags))
    flags = f"{RUN} {data} --pipeline-model-parallel-size 2 --no-shared-storage"
    flags += " --enable-hf2mg-convert --load model --mg-save-dir cache"
    done = torchrun(1, "-m mindspeed_adapter.pretrain_gpt", flags, folders=nodes)
    assert [node.returncode for node in done] == [0, 0], done[0].stdout[-3000:]
    alone = pretrain(1, RUN, data, "--hf-model", published("llama3"))
    assert losses(done[1].stdout) == pytest.approx(losses(alone), abs=1e-5)
    for node in nodes:
        assert command("export-hf", node / "cache", node / "out") == 0
        assert_identical(tensors(node / "out"), tensors(published("llama3")))

    (nodes[1] / "model/model.safetensors").unlink()
    for node in torchrun(1, "-m mindspeed_adapter.pretrain_gpt", flags, folders=nodes):
        assert node.returncode and "model has no weights" in node.stdout


def growth(*arguments):
    """Megabytes that a command adds to the peak resident memory, mapped files included."""
    import mindspeed_adapter.hf.exporting  # noqa: F401

    def status(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    before = status("VmRSS")
    assert command(*arguments) == 0
    return round((status("VmHWM") - before) * 1024 / 1e6)


def measure(folder, layers):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    config = AutoConfig.for_model("llama", num_hidden_layers=layers, vocab_size=4096, **sizes)
    config.save_pretrained(source := folder / "source")
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    weights = {name: torch.ones(x.shape, dtype=torch.bfloat16) for name, x in shapes.items()}
    save_file(weights, source / "model.safetensors")
    found = {"model": round(sum(x.nbytes for x in weights.values()) / 1e6)}
    del weights
    save_rank_files(source, folder / "torch", 2, 2)
    found["import"] = run_ranks(1, growth, "import-hf", source, folder / "torch_dist").results[0]
    for form in ("torch_dist", "torch"):
        export = ["export-hf", folder / form, folder / f"{form}-out", "--max-shard-mb 50"]
        found[form] = run_ranks(1, growth, *export).results[0]
    shutil.rmtree(folder)
    return found


def test_memory_does_not_follow_the_model(tmp_path):
    small, large = measure(tmp_path / "small", 4), measure(tmp_path / "large", 46)
    print(small, large)
    assert round(large.pop("model") / small.pop("model")) == 10
    # The largest tensor has 12 MB, and a shard 50 MB.
    assert all(large[name] < small[name] + 50 and large[name] < 200 for name in small)
