"""DPO against TRL's trainer, from the same raw pairs."""

import functools
import json
import re
import shutil
from argparse import Namespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from transformers import AutoModelForCausalLM

from mindspeed_adapter.data.instructions import prefixes
from mindspeed_adapter.training.dpo import pair_losses
from tests.hf.models import command, edit_tensors, tensors
from tests.support.layouts import CP2, EP2, FULL, INTERLEAVED, PP2, SP2
from tests.support.npu import run_on_npu
from tests.support.ranks import RankFailed
from tests.support.training import losses, run_launcher, words
from tests.tuning.data import CHATML, alpaca_rows, chat_model, write
from tests.tuning.test_training import MAIN, tune

PAIRS, LR, BETA = 4, 0.02, 0.3
# Under plain SGD, the weights move by the gradients. Each step takes every pair.
RUN = f"""
    --stage dpo --dpo-beta {BETA} --seq-length 128 --global-batch-size {PAIRS} --num-train-epochs 3
    --lr {LR} --lr-decay-style constant --weight-decay 0 --clip-grad 0 --num-workers 0
"""
SGD = "--optimizer sgd --sgd-momentum 0"


def rows():
    texts = alpaca_rows()
    return [
        {"instruction": a["input"], "chosen": a["output"], "rejected": b["output"][:30]}
        for a, b in zip(texts[:PAIRS], texts[PAIRS:], strict=False)
    ]


def turn(role, text):
    return {"role": role, "content": text}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = chat_model(tmp_path_factory.mktemp("chat"))
    # TRL would also train the line break after an answer's end token.
    (folder / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    return folder


@pytest.fixture
def flags(model, tmp_path):
    data = write(tmp_path / "pairs.json", rows())
    return words(RUN, "--hf-model", model, "--data-path", data, "--output-prefix", tmp_path / "P")


@functools.cache
def in_trl(model, kind):
    """Each step's loss, and the last weights."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    roles = {"instruction": "user", "chosen": "assistant", "rejected": "assistant"}
    data = [{name: [turn(roles[name], x)] for name, x in row.items()} for row in rows()]
    config = DPOConfig(
        output_dir=model.parent / "trl",
        loss_type=[kind],
        beta=BETA,
        per_device_train_batch_size=PAIRS,
        num_train_epochs=3,
        optim="sgd",
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **dict.fromkeys(("bf16", "gradient_checkpointing"), False),
        use_cpu=True,
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(model) for _ in "pr")
    pairs = Dataset.from_list(data).rename_column("instruction", "prompt")
    (trainer := DPOTrainer(policy, reference, config, train_dataset=pairs)).train()
    curve = {each["step"]: each["loss"] for each in trainer.state.log_history if "loss" in each}
    return curve, policy.state_dict()


@pytest.mark.parametrize(
    ("kind", "ranks", "layout"),
    [
        ("sigmoid", 1, ""),
        pytest.param("ipo", 4, f"{SP2} {CP2} --pack {FULL}", marks=pytest.mark.releases),
        pytest.param("hinge", 2, f"{PP2} --micro-batch-size 2", marks=pytest.mark.releases),
        ("sigmoid", 2, f"{CP2} --no-calculate-per-token-loss --no-pad-to-seq-lengths"),
        pytest.param("sigmoid", 4, INTERLEAVED, marks=pytest.mark.slow),
    ],
)
def test_losses_and_gradients_are_trls(kind, ranks, layout, model, flags, tmp_path):
    if "--pack" in layout:  # Two sequences then hold the four pairs.
        layout += " --seq-length 160 --global-batch-size 2"
    log = tune(ranks, flags, SGD, "--dpo-loss-type", kind, layout, "--save", tmp_path / "ckpt")
    (curve, wanted), first = in_trl(model, kind), tensors(model)
    assert losses(log) == pytest.approx(curve, rel=2e-5, abs=2e-5) and curve[3] != curve[1]
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    for name, x in tensors(tmp_path / "out").items():
        moved = (wanted[name] - first[name]).abs().max()
        assert (x - wanted[name]).abs().max() <= 1e-4 * moved + 3e-7, name


def test_simpo_smoothing_and_the_tuning_term_follow_their_formulas():
    policy, reference = torch.tensor([[-6.0, -4.0]]), torch.tensor([[-5.0, -7.0]])
    lengths = torch.tensor([[3.0, 8.0]])
    args = Namespace(dpo_beta=2, dpo_label_smoothing=0.1, simpo_gamma=0.7, pref_ftx=0.5)
    for kind, base, z in (("sigmoid", reference, 2 * -4.0), ("simpo", 0, 2 * (-2 + 0.5) - 0.7)):
        args.dpo_loss_type, z = kind, torch.tensor(z)
        wanted = -0.9 * F.logsigmoid(z) - 0.1 * F.logsigmoid(-z) + 0.5 * 2
        assert pair_losses(args, policy, base, lengths)[0].item() == pytest.approx(wanted.item())


def test_simpo_trains_with_no_reference(flags):
    curve = losses(tune(1, flags, "--dpo-loss-type simpo"))
    assert curve[3] < curve[1] != pytest.approx(numpy.log(2), abs=1e-3)


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (2, "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"),
        pytest.param(1, "--lora-target-modules all", marks=pytest.mark.releases),
    ],
)
def test_a_resume_keeps_the_reference(ranks, more, flags, tmp_path):
    whole = losses(tune(ranks, flags, more, "--save-interval 1 --save", tmp_path / "ckpt"))
    assert whole[1] == pytest.approx(numpy.log(2)) and whole[3] < whole[2] < whole[1]
    resumed = tune(ranks, flags, more, "--ckpt-step 1 --load", tmp_path / "ckpt")
    assert losses(resumed) == {2: whole[2], 3: whole[3]}
    if "gather" in more:
        assert losses(tune(1, flags)) == pytest.approx(whole, abs=1e-4)


def test_a_reference_that_has_changed_is_refused_and_can_be_named(model, flags, tmp_path):
    start, moved, saved = tmp_path / "start", tmp_path / "moved", tmp_path / "ckpt"
    assert command("import-hf", model, start) == 0
    first = "--save-interval 1 --finetune --load", start, "--save", saved
    whole, again = losses(tune(1, flags, *first)), words(flags, "--ckpt-step 2 --load", saved)
    assert losses(tune(1, again)) == {3: whole[3]}
    start.rename(moved)
    with pytest.raises(RankFailed, match=r"start, is gone\. Name it with --ref-model"):
        tune(1, again)
    assert losses(tune(1, again, "--ref-model", moved)) == {3: whole[3]}
    other = shutil.copytree(model, tmp_path / "other")
    edit_tensors(other, {"model.norm.weight": tensors(model)["model.norm.weight"] * 2})
    with pytest.raises(RankFailed, match="had other weights"):
        tune(1, again, "--ref-model", other)
    assert losses(tune(1, flags, "--ref-model", other))[1] != pytest.approx(whole[1], abs=1e-3)


def test_the_reference_is_the_named_iteration(model, flags, tmp_path):
    saved = tmp_path / "ckpt"
    tune(1, flags, "--save-interval 2 --save", saved)
    start = words(flags, "--num-train-epochs 1 --finetune --ckpt-step 2 --load", saved)
    # The loss is log 2 where the reference is the policy, which the last iteration is not.
    same = losses(tune(1, start, "--refer-model-iter 2 --ref-model", saved))
    last = losses(tune(1, start, "--ref-model", saved))
    assert same[1] == pytest.approx(numpy.log(2)) and last[1] > same[1] + 1e-3


@pytest.mark.parametrize(
    ("iteration", "message"), [(2, "no iterations. Remove --refer"), (0, "must be at least 1")]
)
def test_an_iteration_that_would_be_ignored_is_refused(model, flags, iteration, message):
    with pytest.raises(RankFailed, match=message):
        tune(1, flags, f"--refer-model-iter {iteration} --ref-model", model)


def test_tuned_adapters_are_the_reference_of_their_run(model, flags, alpaca, tmp_path):
    base, tuned, saved = (tmp_path / x for x in "abc")
    assert command("import-hf", model, base) == 0
    lora = "--lora-target-modules all --save-interval 1"
    sft = "--stage sft --dpo-beta 0.1 --num-train-epochs 0.2 --data-path", alpaca
    tune(1, flags, lora, *sft, "--load", base, "--save", tuned)
    (tracker := tuned / "latest_checkpointed_iteration.txt").write_text("1")
    whole = losses(tune(1, flags, lora, "--finetune --load", tuned, "--save", saved))
    tracker.write_text("2")
    assert whole[1] == pytest.approx(numpy.log(2))
    assert losses(tune(1, flags, lora, "--ckpt-step 2 --load", saved)) == {3: whole[3]}


def test_experts_validation_and_the_npu_path(model, flags, tmp_path):
    from tests.hf import moe_models

    folder = shutil.copytree(model, tmp_path / "moe", ignore=shutil.ignore_patterns("*.safet*"))
    moe_models.build("glm", vocab_size=520).save_pretrained(folder)
    more = words(flags, "--hf-model", folder, "--split 3,1,0 --moe-aux-loss-coeff 0.1 --lr 1e-3")
    one = tune(1, more, "--micro-batch-size 2 --moe-router-load-balancing-type seq_aux_loss")
    more += words("--moe-router-load-balancing-type seq_aux_loss", EP2)
    lane = run_on_npu(2, run_launcher, more, MAIN).log
    assert losses(lane) == pytest.approx(losses(one), abs=1e-4) and len(losses(one)) == 3
    held_out = [re.search(r"validation set \| lm loss value: (\S+)", x)[1] for x in (one, lane)]
    assert float(held_out[0]) == pytest.approx(float(held_out[1]), abs=1e-4)


def read(prefix):
    columns = map(IndexedDataset, prefixes(prefix, True))
    return [[column[n].tolist() for n in range(len(column))] for column in columns]


def test_each_spelling_of_a_pair_gives_the_same_data(model, tmp_path):
    def said(role, text):
        return {"from": role, "value": text}

    Q, A, B = (lambda row, key=key: row[key] for key in ("instruction", "chosen", "rejected"))
    spellings = {
        "a.json": lambda r: r,
        "b.csv": lambda r: {"question": Q(r), "Chosen": A(r), "Rejected": B(r)},
        "c.csv": lambda r: {
            "conversations": [said("human", Q(r))],
            "chosen": said("gpt", A(r)),
            "rejected": said("gpt", B(r)),
        },
        "d.jsonl": lambda r: {
            "messages": [turn("user", Q(r)), turn("assistant", A(r))],
            "rejected_response": B(r),
        },
        "e.parquet": lambda r: {
            "prompt": Q(r),
            "chosen": [turn("user", Q(r)), turn("assistant", A(r))],
            "rejected": [turn("user", Q(r)), turn("assistant", B(r))],
        },
    }
    spellings["f.csv"] = spellings["e.parquet"]
    spellings["g.json"] = lambda r: spellings["e.parquet"](r) | {"prompt": [turn("user", Q(r))]}
    spellings["h.json"] = lambda r: spellings["d.jsonl"](r) | {"chosen": A(r)}
    found = []
    for name, spell in spellings.items():
        given = write(tmp_path / name, list(map(spell, rows()))), "--tokenizer-name-or-path", model
        assert command("preprocess --output-prefix", tmp_path / name[0], "--input", *given) == 0
        found.append(read(tmp_path / name[0]))
    assert all(each == found[0] for each in found) and len(found[0][0]) == PAIRS


def test_only_what_follows_the_shared_turns_is_trained(model, tmp_path, capsys):
    row = {"instruction": "Q", "chosen": "A", "rejected": "B", "history": [["X", "Y"]]}
    (tmp_path / "p.json").write_text(json.dumps([row, row | {"rejected": ""}]))
    given = "--input", tmp_path / "p.json", "--tokenizer-name-or-path", model
    assert command("preprocess --output-prefix", tmp_path / "P", *given) == 0
    report = capsys.readouterr().out
    assert re.findall("⟦(.*?)<", report) == ["A", "B"] and "1 samples kept" in report
    rest = [turn("user", "R"), turn("assistant", '[{"a": 2}]')]
    row = {name: [turn("assistant", name), *rest] for name in ("chosen", "rejected")}
    (tmp_path / "p.json").write_text(json.dumps([row | {"prompt": "Q"}]))
    assert command("preprocess --output-prefix", tmp_path / "P", *given) == 0
    trained = re.findall("⟦(.*?)<", capsys.readouterr().out)
    assert trained == ["chosen", '[{"a": 2}]', "rejected", '[{"a": 2}]']


def test_mindspeeds_prepared_pairs_train(flags, tmp_path):
    wanted = losses(tune(1, flags))
    for name, column in zip(prefixes(tmp_path / "M", True), read(tmp_path / "P"), strict=True):
        builder = IndexedDatasetBuilder(f"{name}.bin", numpy.int32)
        for entry in column:
            builder.add_document(numpy.array(entry), [len(entry)])
        builder.finalize(f"{name}.idx")
    assert losses(tune(1, flags, "--is-pairwise-dataset --data-path", tmp_path / "M")) == wanted
    with pytest.raises(RankFailed, match="was prepared for --stage dpo"):
        tune(1, flags, "--stage sft --dpo-beta 0.1 --data-path", tmp_path / "M")
