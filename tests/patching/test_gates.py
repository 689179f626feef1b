"""Each gate passes on the real tree, and fails on the fault that it is there for."""

import json
import runpy
import shutil
from collections import defaultdict

import pytest
from coverage import CoverageData

from ci import docs, lock, patch_coverage
from mindspeed_adapter import cli
from mindspeed_adapter.diagnostics import drift
from mindspeed_adapter.features import FEATURES
from mindspeed_adapter.patches import order
from mindspeed_adapter.patching import registry, trace
from mindspeed_adapter.patching.patch import Patch, Releases
from tests.support.python import run_python
from tests.support.ranks import run_ranks


def patches(*flags):
    """The command, in a process where no test has declared patches of its own."""
    outcome = run_ranks(1, cli.main, ["patches", *flags])
    return outcome.results[0], outcome.log


@pytest.mark.releases
def test_the_listing():
    status, text = patches("--json")
    rows = json.loads(text[text.index("[\n") :])
    assert status == 0 and len({row["name"] for row in rows}) == len(rows)
    for row in rows:
        assert row["kind"] in ("wrap", "replace") and row["reason"] and row["retire"]
        is_idle = row["condition"] in ("npu", "no Triton") or "mcore_bridge" in row["target"]
        assert row["applied"] != is_idle, row
    assert all(row["target"] in patches()[1] for row in rows[:1] + rows[-1:])


def test_a_patch_counts_only_once_its_feature_was_on(tmp_path, monkeypatch, capsys):
    source = (
        "def double(original, is_on):\n    if not is_on:\n        return original()\n    return 2\n"
    )
    (toy := tmp_path / "toy.py").write_text(source)
    patch = Patch("toy:a", "wrap", runpy.run_path(str(toy))["double"], "toys", "test")
    monkeypatch.setattr(patch_coverage, "PATCHES", [patch])
    monkeypatch.delenv(trace.VARIABLE, raising=False)
    assert trace.instrument(patch) is patch.function  # A normal run pays nothing.
    monkeypatch.setenv(trace.VARIABLE, str(entered := tmp_path / "trace"))
    monkeypatch.setenv("COVERAGE_FILE", str(tmp_path / "lines"))
    monkeypatch.chdir(tmp_path)

    def verdict(*lines):
        (data := CoverageData(tmp_path / "lines")).add_lines({str(toy): lines})
        data.close()
        return patch_coverage.main(entered), capsys.readouterr().out.splitlines()[0]

    entered.touch()
    assert verdict(1) == (1, "No test runs toys/double on toy:a")
    trace.instrument(patch)(int, False)
    assert verdict(1, 2, 3) == (1, "No test runs the lines [4] of toys/double on toy:a")
    assert verdict(1, 2, 4) == (0, "Patch coverage: 1 of 1.")


@pytest.mark.releases
def test_the_installed_megatron_has_not_drifted():
    status, text = patches("--check")
    assert status == 0 and "no drift" in text, text


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_an_upgrade_lists_what_is_gone_and_what_has_changed(tmp_path):
    newest = lock.unpacked(lock.RELEASES[-1]) / "megatron"
    core = shutil.copytree(newest, tmp_path / "megatron") / "core"
    edit(core / "package_info.py", "MINOR = ", "MINOR = 99  # Was ")
    edit(core / "datasets/utils.py", "def compile_helpers(", "def build_helpers(")
    edit(core / "parallel_state.py", "def get_nccl_options(pg_name", "def get_nccl_options(name")
    edit(core / "transformer/mlp.py", "x_glu, x_linear = ", "x_linear, x_glu = ")
    edit(core / "transformer/mlp.py", "import warnings", "import warnings  # Not in any target.")
    done = run_python("-m", "mindspeed_adapter", "patches", "--check", path=[tmp_path], check=False)
    assert done.returncode == 1
    assert {
        "megatron.core.datasets.utils:compile_helpers is gone, or is only imported there",
        "megatron.core.parallel_state:get_nccl_options changed signature, "
        "from (pg_name, nccl_comm_cfgs) to (name, nccl_comm_cfgs)",
        "megatron.core.transformer.mlp:MLP changed body",
        "megatron.core.transformer.mlp:MLP.forward changed body",
    } == set(done.stdout.splitlines()[:-2])
    assert "but Python finds 0.99" in done.stdout and "5 problem(s)" in done.stdout


def check_with_a_stale_alias():
    from megatron.core.transformer import attention

    attention.Attention.rotate = staticmethod(attention.apply_rotary_pos_emb.__wrapped__)
    return cli.main(["patches", "--check"])


def test_a_stale_alias_is_named():
    outcome = run_ranks(1, check_with_a_stale_alias)
    assert outcome.results == [1]
    assert "attention:Attention[rotate][__func__] still holds the unpatched" in outcome.log


def test_a_patch_that_is_not_in_the_lock_is_named(monkeypatch, tmp_path):
    new = Patch("megatron.core.utils:ensure_divisibility", "wrap", len, "toys", "test")
    monkeypatch.setattr(drift, "PATCHES", [*registry.PATCHES, new])
    assert f"{new.target} is not in the lock" in drift.find_drift()
    monkeypatch.setattr(lock, "RELEASES", lock.RELEASES[-1:])
    assert new.target in lock.render() and new.target not in drift.LOCK.read_text()


def test_stale_docs_are_named(tmp_path, capsys):
    folder = ["--folder", str(tmp_path)]
    assert docs.main(folder) == docs.main([*folder, "--check"]) == 0
    edit(tmp_path / "flags.md", "--recompute-norm", "--recompute")
    assert docs.main([*folder, "--check"]) == 1
    assert capsys.readouterr().out == "docs/flags.md is stale. Run `make docs`.\n"


def test_the_order_of_the_features_decides_nothing():
    """Any two steps that could meet have their order in `patches/order.py`."""
    ours = [feature for feature in FEATURES if feature.releases == Releases()]
    turns = [order.turn(each) for feature in ours for each in feature.translators]
    assert sorted(turns) == list(range(len(order.TRANSLATORS)))
    depths = defaultdict(list)
    for patch in (patch for feature in ours for patch in feature.patches if patch.runs == "call"):
        depths[patch.target, patch.releases].append(order.depth(patch))
    shared = {target: each for (target, _), each in depths.items() if len(each) > 1}
    assert len(shared) == len(order.WRAPPERS)
    assert [x for x, each in shared.items() if sorted(each) != [*range(1, len(each) + 1)]] == []
