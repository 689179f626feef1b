"""The five recipes in examples/, at their small sizes and in their own precision.

On the other releases and on the NPU lane, each trains, saves and resumes with the CPU's figures.
"""

import os
import random
import re
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from examples.tiny_glm import glm, write_task
from mindspeed_adapter.rl import options
from mindspeed_adapter.rl.engine.sglang import split_options
from mindspeed_adapter.rl.objective import Trajectory
from mindspeed_adapter.rl.trainer import Trainer
from mindspeed_adapter.rl.weights import Publisher
from tests.hf.models import command, save_model
from tests.npu.jobs import LOSS_BOUND, MAIN, NORM_BOUND, assert_as_on_the_cpu, figures
from tests.support import mamba
from tests.support.mamba import write_as_mindspeed
from tests.support.npu import run_on_npu
from tests.support.ranks import run_ranks
from tests.support.recipes import launches
from tests.support.releases import OTHERS, run_on_release
from tests.support.tokenizers import train_hf_tokenizer
from tests.support.training import ROOT, words
from tests.tuning.data import alpaca_rows, chat_model, write

pytestmark = [pytest.mark.slow, pytest.mark.across]
SHORT = "--save-interval 2 --exit-interval 2 --eval-iters 0"
CHIPS = os.environ.get("NPU_CHIPS", "A2").split()


def run(name, variables, *more, main=MAIN, index=0, without=""):
    """One launch of a script, held to the CPU's. `{}` in a variable or flag is the platform."""

    def launch(platform):
        given = {key: str(value).format(platform) for key, value in variables.items()}
        flags = [word.format(platform) for word in words(SHORT, *more)]
        return launches(name, given | {"SMALL": 1}, flags)[index]

    def flags(platform):
        """`without` names flags, which leave with their values."""
        grouped = re.split(r"\0(?=--)", "\0".join(launch(platform).flags))
        kept = (each.split("\0") for each in grouped)
        return [word for each in kept if each[0] not in without.split() for word in each]

    with mock.patch.dict(os.environ, launch("cpu").exported):
        return assert_as_on_the_cpu(launch("cpu").ranks, flags, CHIPS, main, releases=OTHERS)


def assert_resumes(first, second):
    steps = [sorted({step for step, _ in figures(each.log)}) for each in (first, second)]
    assert steps == [[1, 2], [3, 4]]
    for (initial, saved, _), (loaded, *_) in zip(first.results, second.results, strict=True):
        assert all(map(torch.equal, saved, loaded)) and not all(map(torch.equal, saved, initial))


def initialised(config):
    """As transformers does it. Large random weights would make the gradient's norm chaotic."""
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


@pytest.fixture
def text(corpus):
    return {"DATA": corpus / "text_text_document", "TOKENIZER_MODEL": corpus / "tokenizer.model"}


def test_checkpoint(text, tmp_path):
    variables = text | {"SAVE_DIR": tmp_path / "{}"}
    for pair in ((0, 1), (2, 3)):
        assert_resumes(*(run("checkpoint.sh", variables, index=index) for index in pair))


def test_kimi_k2(corpus, tmp_path):
    tokenizer = train_hf_tokenizer(tmp_path / "tokenizer")
    source = ["--input", corpus / "text.jsonl", "--tokenizer-name-or-path", tokenizer]
    assert command("preprocess --append-eod --output-prefix", tmp_path / "text", source) == 0
    variables = {"DATA": tmp_path / "text_text_document", "HF_DIR": tokenizer}
    variables["SAVE_DIR"] = tmp_path / "{}"
    vocabulary = "--vocab-size 512 --padded-vocab-size 512"
    assert_resumes(*(run("kimi-k2.sh", variables, vocabulary) for _ in range(2)))


def test_mamba2(text, tmp_path):
    main, saved = "mindspeed_adapter.training.gpt:pretrain_mamba", tmp_path / "{}"
    # With two heads, the gradient of a layer's `D` can cancel to less than bf16's rounding.
    wide = "--hidden-size 256"
    sizes = {"hidden_size": 256, "expand": 2, "num_heads": 8, "head_dim": 64, "state_size": 128}
    config = mamba.config(tied=True, vocab_size=512, conv_kernel=4, **sizes)
    theirs = write_as_mindspeed(initialised(config), tmp_path / "theirs")
    assert_resumes(
        run("mamba2.sh", text | {"LOAD_DIR": theirs}, wide, "--save", saved, main=main),
        run("mamba2.sh", text | {"LOAD_DIR": saved}, wide, main=main, without="--finetune"),
    )


def test_llama3_lora(tmp_path):
    sizes = {"num_hidden_layers": 10, "hidden_size": 64, "intermediate_size": 96}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
    source = save_model(tmp_path / "llama", "llama3", **sizes, **heads)
    initialised(AutoConfig.from_pretrained(source)).bfloat16().save_pretrained(source)
    AutoTokenizer.from_pretrained(chat_model(tmp_path / "chat")).save_pretrained(source)
    variables = {"DATA": write(tmp_path / "a.parquet", alpaca_rows()), "HF_DIR": source}
    variables["WORK_DIR"] = tmp_path / "{}"
    flags = words("--vocab-size 520 --padded-vocab-size 520 --save", tmp_path / "{}/saved")
    script, main = "llama3-lora.sh", "mindspeed_adapter.training.gpt:posttrain"
    first = run(script, variables, flags, main=main)
    flags += words("--load", tmp_path / "{}/saved")
    start = "--finetune --enable-hf2mg-convert --model-type-hf --mg-save-dir"
    assert_resumes(first, run(script, variables, flags, main=main, without=start))


def test_the_manuals_smollm2_in_bf16(corpus, tmp_path):
    text = "".join((ROOT / "docs" / page).read_text() for page in ("data.md", "huggingface.md"))
    text = text.replace("\\\n", " ").replace("models/llama3", "HuggingFaceTB/SmolLM2-135M")
    text = text.replace("corpus.jsonl", str(corpus / "text.jsonl"))
    text = text.replace("data/corpus", str(tmp_path / "corpus"))
    assert command(re.search(r"mindspeed-adapter (preprocess .*)", text)[1]) == 0
    given = re.search(r"mindspeed_adapter.pretrain_gpt (.*SmolLM2.*) --save ckpt", text)[1]
    # Over 30 layers, bf16 moves either platform's loss by up to 0.2% from the one in fp32.
    flags = words(given, "--train-iters 2")
    assert_as_on_the_cpu(2, lambda _: flags, CHIPS, loss_bound=4e-3)


def rollout(flags):
    """On one rank: the trainer's part of a rollout. Returns its figures, and weights around it."""
    args = options.parse(flags)
    trainer, draw = Trainer(args), random.Random(args.iteration)
    samples = [
        Trajectory(draw.choices(range(25), k=4 + length), 4, [-3.0] * length, draw.random() + 0.5)
        for length in range(2, 10)
    ]
    publisher = Publisher(args, trainer.model)
    before = [x.clone() for _, x in publisher.tensors()]
    (step,) = trainer.train(samples)
    trainer.save(args.iteration + 1, 0, True)
    return step, before, [x.clone() for _, x in publisher.tensors()]


def test_glm_rl(tmp_path):
    model = glm(tmp_path / "model", torch.bfloat16, std=0.05)
    assert command("import-hf", model, tmp_path / "reference") == 0
    task = write_task(tmp_path / "task.jsonl")
    variables = {"HF_DIR": model, "TORCH_DIST_DIR": tmp_path / "reference", "SMALL": 1}

    def flags(platform):
        (launch,) = launches("glm-rl.sh", variables | {"PROMPTS": task, "EVAL": task})
        # One step: past it, a clip of 1e-4 would turn rounding into another gradient.
        one = "--rollout-batch-size 1 --num-steps-per-rollout 1 --save-interval 1"
        folders = ["--save", tmp_path / platform, "--load", tmp_path / platform]
        return words(split_options(launch.flags)[0], one, folders)

    wanted = [run_ranks(4, rollout, flags("cpu")).results[0][0] for _ in range(2)]
    for release in OTHERS:
        for step in wanted:
            found = run_on_release(release, 4, rollout, flags(release)).results[0][0]
            assert [found[x] for x in ("loss", "grad_norm")] == [step["loss"], step["grad_norm"]]
    for chip in CHIPS:
        first, second = (run_on_npu(4, rollout, flags(chip), chip=chip).results for _ in range(2))
        for (found, _, _), step in zip((first[0], second[0]), wanted, strict=True):
            assert found["loss"] == pytest.approx(step["loss"], rel=LOSS_BOUND)
            assert found["grad_norm"] == pytest.approx(step["grad_norm"], rel=NORM_BOUND)
        (_, initial, saved), (_, loaded, _) = first[0], second[0]
        assert all(map(torch.equal, saved, loaded)) and not all(map(torch.equal, saved, initial))
