"""From the engine's samples to the weights that go back to it, against torch's Adam."""

import random
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file

from examples.tiny_glm import glm, save_tokenizer
from mindspeed_adapter.rl import options
from mindspeed_adapter.rl.engine import embedded, sampling
from mindspeed_adapter.rl.objective import Trajectory
from mindspeed_adapter.rl.trainer import Trainer
from mindspeed_adapter.rl.weights import Publisher
from tests.hf import models, moe_models
from tests.rl.formulas import BASE, TEMPERATURE, load, plain_loss, scores
from tests.support.layouts import CP2, SP2
from tests.support.ranks import run_ranks
from tests.support.rl import rl_flags

TWO_STEPS = f"""
    --fp32 --rollout-temperature {TEMPERATURE} --rollout-batch-size 3 --num-steps-per-rollout 2
    --use-tis --eps-clip 0.1 --eps-clip-high 0.25 --weight-decay 0 --adam-eps 1e-3
"""


def generate(folder, length):
    requests = [
        sampling.Request(
            [1, 4, *range(5, 5 + n)], length, TEMPERATURE, 1, -1, {0, 3}, random.Random(n)
        )
        for n in range(6)
    ]
    sampling.generate(embedded.load_model(str(folder)), requests)
    return [
        Trajectory(r.prompt + r.tokens, len(r.prompt), r.log_probabilities, advantage)
        for r, advantage in zip(requests, (1, -1, 0.5, -0.5, 2, -2), strict=True)
    ]


def one_rollout(flags, samples):
    args = options.parse(flags)
    trainer = Trainer(args)
    steps = trainer.train(samples)
    return steps, {name: x.clone() for name, x in Publisher(args, trainer.model).tensors()}


def assert_trains_as_torch(outcome, samples, theirs, reference, folder, **settings):
    """Two steps against one set of old log-probabilities. `theirs` is trained into `folder`."""
    with torch.no_grad():
        cases = [(s, scores(theirs, s)[0], scores(reference, s)[0]) for s in samples]
    optimizer = torch.optim.Adam(theirs.parameters(), 1e-3, eps=1e-3)
    settings = Namespace(**BASE | {"use_tis": True} | settings)
    for metrics, step in zip(outcome[0][0], (cases[:3], cases[3:]), strict=True):
        optimizer.zero_grad()
        (loss := plain_loss(theirs, step, settings)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        assert metrics["engine_gap"] < 1e-5
    theirs.save_pretrained(folder)
    weights = {name: x for _, found in outcome for name, x in found.items()}
    torch.testing.assert_close(weights, load_file(folder / "model.safetensors"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, ""), (2, "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1")],
    ids=["one", "virtual"],
)
def test_a_reference_that_is_not_the_start(tmp_path, ranks, layout):
    shape = {"num_hidden_layers": 4, "tie_word_embeddings": True, "attention_dropout": 0.5}
    model, other = glm(tmp_path / "model", **shape), glm(tmp_path / "other", std=0.12, **shape)
    assert models.command("import-hf", model, tmp_path / "start") == 0
    assert models.command("import-hf", other, tmp_path / "reference") == 0
    samples = generate(model, 9)
    assert len({len(s.tokens) - s.prompt_length for s in samples}) > 2
    flags = rl_flags(
        model,
        ranks,
        f"{TWO_STEPS} {layout} --use-kl-loss --kl-loss-coef 0.5 --kl-loss-type k2",
        ["--load", tmp_path / "start", "--ref-load", tmp_path / "reference"],
    )
    outcome = run_ranks(ranks, one_rollout, flags, samples).results
    assert all(metrics["kl"] > 1e-3 for metrics in outcome[0][0])
    kl = {"kl_loss_coef": 0.5, "kl_loss_type": "k2"}
    assert_trains_as_torch(outcome, samples, load(model), load(other), tmp_path / "trained", **kl)


LAYOUTS = {"one": (1, ""), "cp2": (2, CP2), "tp2": (2, SP2)}
KINDS = [(source, kind) for source in (models, moe_models) for kind in source.KINDS]


@pytest.mark.parametrize(
    ("source", "kind", "ranks", "layout"),
    [  # The families take the layouts in turn, and the other pairs are slow.
        pytest.param(
            *(source, kind, *LAYOUTS[name]),
            id=f"{source.__name__.rpartition('.')[2]} {kind} {name}",
            marks=[pytest.mark.slow] * (row % len(LAYOUTS) != column),
        )
        for row, (source, kind) in enumerate(KINDS)
        for column, name in enumerate(LAYOUTS)
    ],
)
def test_each_family(tmp_path, source, kind, ranks, layout):
    model = tmp_path / "model"
    if source is models:
        theirs = load(models.save_model(model, kind, num_hidden_layers=2))
    else:
        torch.manual_seed(0)
        theirs = moe_models.build(kind).eval()
        for name, tensor in theirs.state_dict().items():
            tensor.normal_(float("norm" in name), 0.2)
        moe_models.save(theirs, kind, model)
    save_tokenizer(model)
    samples = generate(model, 12)
    assert max(len(s.tokens) for s in samples) > 16  # Past every window, and YaRN's first length.
    packed = "--use-dynamic-batch-size --max-tokens-per-gpu 48"
    flags = rl_flags(model, ranks, TWO_STEPS, packed, layout)
    outcome = run_ranks(ranks, one_rollout, flags, samples).results
    assert_trains_as_torch(outcome, samples, theirs, theirs, tmp_path / "trained")
