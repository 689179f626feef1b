"""A launch on one rank, against the same flags under another layout or padding."""

import re

import pytest
import torch
import torch.nn.functional as F

from mindspeed_adapter.patching import wrap
from tests.support import parity
from tests.support.ranks import run_ranks
from tests.support.training import run_launcher, words


def observe(flags, expected=None):
    """On one rank: the tensors, whole. Given those, how far this rank's are from them instead."""
    seen, parameters = {}, {}

    def note(when, read, part=lambda parameter: slice(None)):
        for (name, _), parameter in parameters.items():
            if (found := read(parameter)) is None:
                continue
            if expected is None:
                seen[when, name] = found.detach().float().clone()
                continue
            whole = expected[when, name]
            if name.endswith(("word_embeddings.weight", "output_layer.weight")):
                rows = len(found) * parameter_ranks()
                whole = F.pad(whole, (0, 0, 0, rows - len(whole)))
            difference = (found - parity.local_part(whole, parameter, name)).flatten()
            if len(difference := difference[part(parameter)]):
                # The floor is for a gradient that is zero but for rounding, such as a key's bias.
                scale = whole.abs().max().clamp(min=1e-3)
                seen[when, name] = (difference.abs().max() / scale).nan_to_num(1.0).item()

    def parameter_ranks():
        from megatron.core import mpu

        return mpu.get_tensor_model_parallel_world_size()

    @wrap("megatron.training.training:setup_model_and_optimizer", reason="A probe.")
    def probe(original, *args, **kwargs):
        chunks, optimizer, scheduler = original(*args, **kwargs)
        parameters.update(parity.named_globally(chunks))
        note("initial", lambda parameter: parameter)
        step, steps = optimizer.step, iter(range(99))

        def gradient(x):
            return x.main_grad / optimizer.get_loss_scale() if x.requires_grad else None

        def note_and_step():
            when = next(steps)
            note(f"gradient {when}", gradient, lambda x: parity.reduced_range(optimizer, x))
            note(f"bias {when}", lambda x: None if isinstance(x, torch.nn.Parameter) else x)
            return step()

        optimizer.step = note_and_step
        return chunks, optimizer, scheduler

    run_launcher(flags)
    return seen


def logged(log):
    """Every loss and norm of the iterations' and evaluations' lines."""
    lines = "".join(re.findall(r"(?m)^.*(?:iteration +\d+/|validation loss at).*$", log))
    found = re.findall(r"\| ([\w ]*(?:loss|norm|loss value)): (\S+)", lines)
    return {(n, name): float(x) for n, (name, x) in enumerate(sorted(found, key=lambda x: x[0]))}


def assert_same(flags, layouts, bound=1e-4, logs="."):
    """`layouts` are pairs of a world size and flags. `logs` picks the logged values that count."""
    alone = run_ranks(1, observe, words(flags))
    expected, wanted = alone.results[0], logged(alone.log)
    assert any(x.any() for (when, _), x in expected.items() if when == "gradient 1")
    for ranks, layout in layouts:
        split = run_ranks(ranks, observe, words(flags, layout), expected)
        errors = [(error, key) for each in split.results for key, error in each.items()]
        assert {key for _, key in errors} == expected.keys(), layout
        wrong = sorted((key, x) for x, key in errors if x > bound * (key[0] != "initial"))
        assert not wrong, (
            len(wrong),
            sorted({key for key, _ in wrong if key[0] == wrong[0][0][0]})[:4],
            wrong[-1],
            layout,
        )
        found = logged(split.log)
        assert found.keys() == wanted.keys() and any("grad norm" in key for key in found)
        for key in (key for key in found if re.search(logs, key[1])):
            # Norms are printed to three places.
            close = pytest.approx(wanted[key], rel=bound, abs=1.1e-3 * ("norm" in key[1]))
            assert found[key] == close, (key, found[key], wanted[key], layout)
    return alone.log
