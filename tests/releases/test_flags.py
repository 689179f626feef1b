"""A launch's flags mean the same on every release, and each new one has been looked at."""

import argparse
import dataclasses
from fnmatch import fnmatch
from itertools import pairwise

import pytest
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig
from megatron.training.arguments import add_megatron_arguments

from mindspeed_adapter.errors import AdapterError, PatchError
from mindspeed_adapter.features import FEATURES, Feature, all_flags, features, refusals
from mindspeed_adapter.patches import releases
from tests.support.releases import NEWEST, run_on_release

# Of upstream's inference engine, RL, distillation and sparse attention, which are not run here.
MAY_DIFFER = (
    "--inference-* --rl-* --logits-* *dsa?kernel?backend --gtp-* --triton-* --async-strategy"
)


def make_parser():
    return add_megatron_arguments(argparse.ArgumentParser())


def survey():
    parser = make_parser()
    given, actions = vars(parser.parse_args([])), parser._option_string_actions
    defaults = {flag: repr(given.get(action.dest)) for flag, action in actions.items()}
    sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2}
    for config in (MLATransformerConfig(**sizes), OptimizerConfig()):
        for field in dataclasses.fields(config):
            if isinstance(value := getattr(config, field.name), str | int | float | None):
                defaults[f"{type(config).__name__}.{field.name}"] = repr(value)
    unheard = []
    for flag in all_flags():
        action = actions[flag.name.split()[0]]
        if flag.status == "refused" and flag.parsing is None and " " not in flag.name:
            args, usual = parser.parse_args([]), given[action.dest]
            values = [x for x in action.choices or () if x != usual] or [2]
            setattr(args, action.dest, not usual if action.nargs == 0 else values[0])
            unheard += [flag.name] * (flag.name not in str(refusals(args)))
    assert not refusals(parser.parse_args([]))
    return defaults, {flag.name for flag in all_flags()}, unheard


@pytest.fixture(scope="module")
def surveys():
    return {release: run_on_release(release, 1, survey).results[0] for release in NEWEST}


def matches(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns.split())


@pytest.mark.across
@pytest.mark.parametrize(("older", "newer"), list(pairwise(NEWEST)))
def test_no_default_differs(surveys, older, newer):
    old, new = surveys[older][0], surveys[newer][0]
    names = [x for x in old.keys() & new.keys() if not matches(x, MAY_DIFFER)]
    assert len(names) > 1000
    assert {x: (old[x], new[x]) for x in names if old[x] != new[x]} == {}


@pytest.mark.across
@pytest.mark.parametrize(("older", "newer"), list(pairwise(NEWEST)))
def test_each_new_flag_has_a_status_or_is_left_to_megatron(surveys, older, newer):
    defaults, listed, _ = surveys[newer]
    new = {x for x in defaults.keys() - surveys[older][0].keys() if x.startswith("--")} - listed
    patterns = releases.module_of(newer).LEFT_TO_MEGATRON
    assert sorted(flag for flag in new if not matches(flag, patterns)) == []
    assert [x for x in patterns.split() if not any(fnmatch(flag, x) for flag in new)] == []


@pytest.mark.across
@pytest.mark.parametrize("release", NEWEST)
def test_each_refusal_watches_its_flag(surveys, release):
    """These two are refused elsewhere: as the file is read, and by the layers that they concern."""
    assert set(surveys[release][2]) - {"--yaml-cfg"} == {"--mamba-training-ssm-states-dtype"}


def test_a_flag_that_hides_one_of_megatrons_is_an_error():
    FEATURES.append(feature := Feature("toy"))
    feature.flag("--seed", "Ours.", type=int)
    try:
        with pytest.raises(PatchError, match="Megatron has a --seed too"):
            make_parser()
    finally:
        FEATURES.remove(feature)


@pytest.mark.releases
def test_each_flag_that_is_said_to_hide_one_does(monkeypatch):
    hiding = [(feature, name) for feature in features() for name in feature.shadows]
    assert hiding
    for feature, name in hiding:
        with monkeypatch.context() as patch, pytest.raises(PatchError, match=f"has a {name} too"):
            patch.delitem(feature.shadows, name)
            make_parser()


def test_a_python_caller_is_refused_a_new_option_too():
    if "mtp_hsm" not in MLATransformerConfig.__dataclass_fields__:
        pytest.skip("This release has no such option.")
    with pytest.raises(AdapterError, match="--mtp-hsm is not supported"):
        MLATransformerConfig(num_layers=1, num_attention_heads=1, mtp_hsm=True)
