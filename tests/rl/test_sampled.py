"""The gradient follows how a response was made: its truncation, its experts and its loss mask."""

import random

import numpy
import pytest
import torch
from safetensors.torch import load_file

from examples.tiny_glm import glm
from mindspeed_adapter.rl import truncation
from mindspeed_adapter.rl.objective import Trajectory
from tests.rl.formulas import TEMPERATURE, load
from tests.rl.test_rollouts import TWO_STEPS, one_rollout
from tests.support import npu
from tests.support.layouts import BOTH, CP2, FULL, INTERLEAVED, SELECTIVE, TP2
from tests.support.ranks import run_ranks
from tests.support.rl import rl_flags

LAYERS, EPS_CLIP, KL = 4, (0.9, 1.25), 0.5


def make_samples():
    """Their tokens and experts are random, so many lie outside what the model would choose."""
    draws, samples = random.Random(0), []
    for prompt, response in [(3, 9), (1, 4), (9, 12), (2, 7), (4, 14), (5, 5)]:
        tokens, mask = draws.choices(range(25), k=prompt + response), [0, 1, 1] * response
        rows = [[draws.sample(range(4), 2) for _ in range(LAYERS)] for _ in tokens[1:]]
        mask = draws.sample(mask, response)
        engine = [draws.gauss(-3.2, 0.3) for _ in range(sum(mask))]
        experts = numpy.array(rows, numpy.int16)
        samples.append(Trajectory(tokens, prompt, engine, draws.gauss(), mask, experts))
    return samples


def forward(model, sample, is_replayed):
    """The log-probabilities at the trained places, [R, V], and their tokens, [R, 1]."""

    def replay(at, mlp):
        def hook(_, inputs):
            chosen = torch.tensor(sample.experts[:, at]).long()
            weights = (inputs[0] @ mlp.gate.weight.T).sigmoid().gather(1, chosen)
            return inputs[0], chosen, 2.5 * weights / weights.sum(1, keepdim=True)

        return mlp.experts.register_forward_pre_hook(hook)

    layers = enumerate(model.model.layers if is_replayed else ())
    hooks = [replay(at, layer.mlp) for at, layer in layers if at]
    tokens, keep = torch.tensor(sample.tokens), torch.tensor(sample.mask).bool()
    logits = model(tokens[None, :-1]).logits[0, sample.prompt_length - 1 :] / TEMPERATURE
    for hook in hooks:
        hook.remove()
    return logits.log_softmax(1)[keep], tokens[sample.prompt_length :, None][keep]


def truncated(every, tokens, counts):
    is_kept = every.argsort(1, descending=True).argsort(1) < counts[:, None]
    is_kept.scatter_(1, tokens, True)
    return every.masked_fill(~is_kept, -torch.inf).log_softmax(1).gather(1, tokens)[:, 0]


def plain_steps(model, samples, top_p, top_k, is_per_token):
    cases = []
    with torch.no_grad():
        for sample in samples:
            every, tokens = forward(model, sample, True)
            ranked = every.exp().sort(1, descending=True).values
            counts = (ranked.cumsum(1) - ranked <= top_p).sum(1).clamp(max=top_k)
            tis = (every.gather(1, tokens)[:, 0] - torch.tensor(sample.engine)).exp().clamp(0, 2)
            ref = truncated(*forward(model, sample, False), counts)
            cases.append((sample, counts, tis, truncated(every, tokens, counts), ref))
    optimizer, found = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3), []
    for step in (cases[:3], cases[3:]):
        optimizer.zero_grad()
        loss = 0
        for sample, counts, tis, old, ref in step:
            now = truncated(*forward(model, sample, True), counts)
            ratio, edge = (now - old).exp(), sample.advantage
            policy = torch.maximum(-ratio * edge, -ratio.clamp(*EPS_CLIP) * edge)
            count = sum(len(case[1]) for case in step) if is_per_token else len(step) * len(now)
            loss += (tis * policy + KL * (ref - now) ** 2 / 2).sum() / count
        loss.backward()
        found.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
    return found


def with_a_small_guess(flags, samples):
    truncation.FIRST_GUESS = 2
    return one_rollout(flags, samples)


@pytest.mark.parametrize(
    ("ranks", "layout", "top_p", "top_k", "run"),
    [
        pytest.param(2, f"{BOTH} {FULL}", 0.7, 25, run_ranks, marks=pytest.mark.releases),
        (2, f"{INTERLEAVED} {SELECTIVE} moe --calculate-per-token-loss", 0.8, 12, run_ranks),
        pytest.param(
            4, f"{CP2} {TP2} --sequence-parallel", 1, 14, run_ranks, marks=pytest.mark.slow
        ),
        pytest.param(2, f"{CP2} --moe-grouped-gemm", 0.7, 25, npu.run_on_npu, marks=pytest.mark.ci),
    ],
    ids=["tp-ep-recomputed", "interleaved", "cp-tp", "npu"],
)
def test_two_steps_match_the_plain_formula(tmp_path, ranks, layout, top_p, top_k, run):
    model, samples = glm(tmp_path / "model", num_hidden_layers=LAYERS), make_samples()
    flags = f"{TWO_STEPS} {layout} --rollout-top-p {top_p} --use-rollout-routing-replay"
    flags += f" --rollout-top-k {top_k if top_k < 25 else -1} --log-probs-chunk-size 5"
    flags += f" --use-kl-loss --kl-loss-coef {KL} --kl-loss-type k2 --data-pad-size-multiplier 2"
    outcome = run(ranks, with_a_small_guess, rl_flags(model, ranks, flags), samples).results
    theirs = load(model)
    wanted = plain_steps(theirs, samples, top_p, top_k, "per-token" in layout)
    for metrics, (loss, norm) in zip(outcome[0][0], wanted, strict=True):
        assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
    theirs.save_pretrained(tmp_path / "trained")
    weights = {name: x for _, found in outcome for name, x in found.items()}
    trained = load_file(tmp_path / "trained/model.safetensors")
    torch.testing.assert_close(weights, trained, atol=1e-5, rtol=0)
