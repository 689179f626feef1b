"""What keeps a new release from changing a result in silence."""

import ast
import copy
import inspect
import json
import pickle
import re
import shutil
import tomllib
from argparse import Namespace

import pytest
from megatron.training import arguments
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args

from ci import lock, surface
from ci.wheels import unpacked
from mindspeed_adapter.diagnostics import drift
from mindspeed_adapter.features import FEATURES
from mindspeed_adapter.patches import releases
from mindspeed_adapter.patching.fingerprint import compare, definitions, fingerprint, source_of
from tests.flags.conftest import BASE
from tests.support import edits
from tests.support.training import ROOT

PATCHES = [patch for feature in FEATURES for patch in feature.patches]
BY_NAME = [patch for patch in PATCHES if patch.package == "megatron" and patch.runs == "call"]
LOCKED = json.loads(drift.LOCK.read_text())["releases"]
# What the adapter overrides, repeats, swaps or calls privately, and does not patch.
RELIED_ON = """
    core.ssm.mamba_mixer.MambaMixer.__init__ core.ssm.mamba_mixer.MambaMixer.forward
    core.ssm.mamba_mixer.MambaMixer.sharded_state_dict core.ssm.mamba_mixer._split_tensor_factory
    core.ssm.mamba_layer.MambaLayer.forward core.models.hybrid.hybrid_block.HybridStack.__init__
    core.transformer.multi_latent_attention.MultiLatentAttention.forward
    core.transformer.multi_latent_attention.MLASelfAttention.get_query_key_value_tensors
    core.transformer.moe.experts.SequentialMLP.forward
    core.transformer.moe.token_dispatcher.MoETokenDispatcher.__init__
    core.transformer.moe.token_dispatcher.MoEAlltoAllTokenDispatcher.token_dispatch
    core.transformer.moe.router.topk_routing_with_score_function
    core.transformer.dot_product_attention.DotProductAttention.forward
    core.optimizer.DistributedOptimizer._copy_model_params_to_main_params
    core.optimizer.DistributedOptimizer._get_main_param_and_optimizer_states
    core.optimizer.Float16OptimizerWithFloat16Params._copy_main_params_to_model_params
    core.tensor_parallel.ColumnParallelLinear._forward_impl
    core.tensor_parallel.RowParallelLinear._forward_impl
    core.models.common.embeddings.RotaryEmbedding._apply_scaling
    training.training.train_step training.checkpointing.read_metadata
    training.checkpointing.get_checkpoint_tracker_filename
""".split()  # noqa: SIM905


def break_function(root, target):
    module, _, attribute = target.partition(":")
    path = source_of(root, module)
    node = ast.parse(path.read_text())
    for name in attribute.split("."):
        *_, node = definitions(node, name)
    lines, first = path.read_text().splitlines(True), node.body[0]
    lines.insert(first.lineno - 1, " " * first.col_offset + "raise SystemExit\n")
    path.write_text("".join(lines))


@pytest.mark.releases
def test_breaking_any_function_that_is_relied_on_shows_as_drift(tmp_path, monkeypatch):
    root = releases.megatron_folder().parent
    monkeypatch.setattr(drift, "megatron_folder", lambda: tmp_path / "megatron")
    for module in {target.partition(":")[0] for target in drift.locked()}:
        path = source_of(root, module).relative_to(root)
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / path, tmp_path / path)
    assert drift.find_drift() == [] and len(RELIED_ON) == 22
    for name in RELIED_ON:
        target = surface.locate(root, f"megatron.{name}")
        module = target.partition(":")[0]
        break_function(tmp_path, target)
        near = {x: y for x, y in drift.locked().items() if x.startswith(f"{module}:")}
        assert any(compare(fingerprint(tmp_path, x), y) for x, y in near.items()), target
        shutil.copy(source_of(root, module), source_of(tmp_path, module))


def test_a_patch_on_a_module_that_only_forwards_is_refused(monkeypatch):
    """It would wait for an import that the real callers never make."""
    old = "megatron.core.recompute:checkpointed_forward"
    monkeypatch.setattr(lock, "patch_targets", lambda release: {old})
    monkeypatch.setattr(surface, "relied_on", lambda root: set())
    assert source_of(unpacked("0.21.0"), "megatron.core.recompute")
    with pytest.raises(SystemExit, match=f"0.21.0 does not define: {old}$"):
        lock.entries("0.21.0")


def test_every_patch_names_its_parameters_and_some_release_has_each():
    open_ended = set()
    for patch in BY_NAME:
        ours = list(inspect.signature(patch.function).parameters.values())[patch.kind == "wrap" :]
        open_ended |= {patch.function.__name__ for x in ours if x.kind >= x.VAR_POSITIONAL}
        entries = [
            targets[each.target]["signature"]
            for targets in LOCKED.values()
            for each in BY_NAME
            if each.function is patch.function and each.target in targets
        ]
        theirs = set(re.findall(r"\w+", " ".join(entries)))
        if theirs and "kwargs" not in theirs:
            assert {x.name for x in ours if x.kind < x.VAR_POSITIONAL} <= theirs, patch.name
    # These take the rest on purpose: to pass it on, or since there is nothing to do with it.
    assert open_ended == {
        "load_model_or_checkpoint",
        "multiply_quantized",
        "record_once_published",
        "run_schedule",
        "skip_warm_up",
        "weigh_predictions_alike",
    }


def test_only_the_releases_modules_name_a_release():
    pattern = re.compile(r"\b0\.(19|2[0-4])\b|Releases\(.*=|is_\w+_min_version\(|v0_\d")
    sources = (path for path in surface.SOURCES if "releases" not in path.parts)
    assert [path.name for path in sources if pattern.search(path.read_text())] == []


def test_the_package_asks_for_the_releases_that_have_a_module():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    after = int(releases.SUPPORTED[-1].split(".")[1]) + 1
    assert f"megatron-core>={releases.SUPPORTED[0]}.0,<0.{after}" in needs
    assert f"megatron-core=={lock.RELEASES[-1]}" in (ROOT / "constraints.txt").read_text()


@pytest.fixture
def linked(monkeypatch):
    monkeypatch.setattr("sys.argv", ["launch", *BASE])
    args = arguments.validate_args(arguments.parse_args())
    return args, pretrain_cfg_container_from_args(args, gpt_config_from_args(args))


@pytest.mark.releases
def test_an_edit_to_the_arguments_reaches_the_run_config(linked):
    args, config = linked
    args.load, args.no_load_optim, args.skip_train = "elsewhere", True, True
    assert (config.checkpoint.load, config.checkpoint.load_optim) == ("elsewhere", False)
    assert config.validation.skip_train
    for other in (copy.copy(args), pickle.loads(pickle.dumps(args))):
        assert type(other) is Namespace and other.load == "elsewhere"


def test_an_edit_that_does_not_is_seen(linked):
    args, _ = linked
    assert edits.lost(args, lambda: setattr(args, "seed", 7)) == []
    assert edits.lost(args, lambda: vars(args).update(seed=8)) == ["rng.seed"]
