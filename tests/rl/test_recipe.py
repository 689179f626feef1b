"""The GLM recipe, as a job on a running Ray cluster."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from examples.tiny_glm import glm, write_task
from tests.hf.models import command
from tests.rl.jobs import assert_same_bits, exported
from tests.support.ranks import free_port, kill_tree
from tests.support.rl import learn, logged
from tests.support.training import ROOT, words

RAY = Path(sys.executable).with_name("ray")


@pytest.fixture
def ray_head(tmp_path):
    """Yields the environment in which `ray job submit` finds it."""
    # With this file, Ray does not ask cloud metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    port = free_port()
    environ = os.environ | {"HOME": str(tmp_path)}
    environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PATH": f"{RAY.parent}:{environ['PATH']}"}
    environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    del environ["RAY_ADDRESS"]
    with tempfile.TemporaryDirectory() as folder, (tmp_path / "ray.log").open("w") as log:
        start = words(
            [RAY, "start", "--head", "--block", "--temp-dir", folder],
            f"--port {free_port()} --dashboard-port {port} --num-cpus 5 --disable-usage-stats",
            f"--dashboard-agent-listen-port {free_port()} --object-store-memory {256 << 20}",
        )
        head = subprocess.Popen(start, env=environ, stdout=log, stderr=log)
        try:
            while "Ray runtime started" not in (tmp_path / "ray.log").read_text():
                assert head.poll() is None, (tmp_path / "ray.log").read_text()
                time.sleep(0.5)
            yield environ | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}"}
        finally:
            kill_tree(head.pid)
            head.wait()


@pytest.mark.recipe
def test_the_recipe_syncs_bit_for_bit_from_tp2_pp2_ep2(ray_head, tmp_path):
    model = glm(tmp_path / "model", torch.bfloat16, std=0.03, has_draft=True)
    assert command("import-hf", model, tmp_path / "reference") == 0
    variables = {
        "SMALL": 1,
        "HF_DIR": "model",  # Ray's workers start in another folder than the script.
        "TORCH_DIST_DIR": "reference",
        "PROMPTS": write_task(tmp_path / "task.jsonl"),
        "EVAL": write_task(tmp_path / "eval.jsonl", 40),
        "DELTA_DIR": tmp_path / "deltas",
    }
    submit = words(
        [RAY, "job", "submit", "--", "env", "--chdir", tmp_path],
        [f"{name}={x}" for name, x in variables.items()],
        [ROOT / "examples/glm-rl.sh"],
        "--save saved --save-interval 1 --save-hf served/{rollout_id}",
    )
    done = subprocess.run(submit, env=ray_head, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    # The job leaves a cluster that it joined running.
    assert subprocess.run([RAY, "job", "list"], env=ray_head, capture_output=True).returncode == 0

    figures = logged(done.stdout, "sync")
    assert "Sending all weights" not in done.stdout
    assert all(0 < figures[step]["density"] < 0.1 for step in (1, 2, 3))
    assert list(logged(done.stdout, "eval aime")) == [0, 3]
    for step in (1, 2, 3):
        served = load_file(tmp_path / f"served/{step - 1}/model.safetensors")
        assert_same_bits(served, exported(tmp_path / "saved", step))
        assert logged(done.stdout)[step]["engine_gap"] < 0.01


@pytest.mark.slow
def test_reward_rises_from_nothing_but_the_script():
    log = learn(40)
    rewards = [figures["reward"] for figures in logged(log).values()]
    assert 10 * fmean(rewards[:5]) < fmean(rewards[-5:]) > 0.2
    assert log[: log.index("rollout 1: ")].count("\n") <= 50
