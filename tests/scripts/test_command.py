"""`try-scripts` says that a script trains only if it does."""

import json
import subprocess
import sys

import pytest

from mindspeed_adapter import cli

LLAMA = """--num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32
    --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope
    --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 1 --global-batch-size 64
    --train-iters 2000 --lr 1e-4 --bf16 --eval-iters 0 --split 100,0,0 --data-path $DATA
    --tokenizer-type PretrainedFromHF --tokenizer-name-or-path $TOKENIZER --save $SAVE"""
TUNING = "--stage sft --handler-name AlpacaStyleInstructionHandler --prompt-type"
TEKKEN = "--tokenizer-type MagistralTokenizer --tokenizer-model $TOKENIZER"
# Each script's further flags, whether it is accepted and trains, and a part of its note.
SCRIPTS = {
    "converted": (
        f"{TUNING} gemma --load $MODEL --enable-hf2mg-convert --model-type-hf llama2 "
        "--pipeline-model-parallel-size 8",
        (True, True, ""),
    ),
    "loaded": (f"--load $MODEL {TEKKEN}", (True, True, "")),
    "no family": ("--load $MODEL --normalization LayerNorm", (True, True, "of its own")),
    "still": ("--lr 0", (True, False, "No weight has changed")),
    "overflows": ("--init-method-std 1e30", (True, False, "")),
    "evaluates": ("--skip-train", (True, False, "should take 2 steps")),
    "refused": ("--scale-depth 2", (False, False, "--scale-depth is not supported")),
    "unknown": ("--no-such-flag", (False, False, "unrecognized arguments: --no-such-flag")),
    "too wide": ("--tensor-model-parallel-size 64", (False, False, "is not a multiple")),
    "own code": ("--spec antigravity layer_spec", (False, False, "is not run here")),
}


@pytest.mark.ci
def test_each_verdict(tmp_path):
    (tmp_path / "in").mkdir()
    for name, (flags, _) in SCRIPTS.items():
        common = (
            LLAMA.replace("--tokenizer-name-or-path $TOKENIZER", "") if TEKKEN in flags else LLAMA
        )
        (tmp_path / "in" / f"{name}.sh").write_text(
            f'DATA="your data"\nSAVE={tmp_path}/theirs\nARGS="{common} {flags}"\n'
            "torchrun --nproc_per_node 8 pretrain_gpt.py $ARGS\n"
        )
    command = [sys.executable, "-m", "mindspeed_adapter", "try-scripts", tmp_path / "in", "--json"]
    done = subprocess.run([*command, "--logs", tmp_path / "logs"], capture_output=True, text=True)
    found = {x["script"].split("/")[-1][:-3]: x for x in json.loads(done.stdout)["scripts"]}
    for name, (_, (accepted, trains, note)) in SCRIPTS.items():
        assert (found[name]["accepted"], found[name]["trains"]) == (accepted, trains), found[name]
        assert note in found[name]["note"] and bool(found[name]["note"]) >= (not trains)
    assert done.returncode == 1 and len(list((tmp_path / "logs").iterdir())) == 7
    assert not (tmp_path / "theirs").exists()


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "does not exist"), (".", "No script there")]
)
def test_nothing_to_try_is_an_error(tmp_path, capsys, name, cause):
    assert cli.main(["try-scripts", str(tmp_path / name)]) == 1
    assert cause in capsys.readouterr().err
