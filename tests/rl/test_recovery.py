"""Killed engines and killed jobs: no sample is trained twice, and no stale weights are served."""

import os
import shutil
import signal

import psutil
import pytest
import ray
from safetensors.torch import load_file

from mindspeed_adapter.rl import engines, job
from tests.rl.jobs import assert_same_bits, kept, on_sglang, show, shown, train_rl, with_reward
from tests.support.ranks import RankFailed
from tests.support.rl import logged, rl_flags

ENGINES = ["embedded", pytest.param("sglang", marks=pytest.mark.across)]
pytestmark = pytest.mark.slow


def engine_pid(host):
    return host.process.main.pid


def kill_twice():
    """The engine, with rollout 2 half generated. Then the job, before version 3 is loaded."""
    generate, send, count = engines.Engine.generate, job.Job._send, iter(range(1000))

    async def then_kill_the_engine(engine, body):
        reply = await generate(engine, body)
        if next(count) == 11:
            os.kill(ray.get(engine.nodes[0].host.__ray_call__.remote(engine_pid)), signal.SIGKILL)
        return reply

    def then_kill_the_job(self, version, full):
        sent = send(self, version, full)
        if version == 3:
            main = psutil.Process(ray.get(self.hosts[0].__ray_call__.remote(engine_pid)))
            show("engine", [each.pid for each in (main, *main.children(recursive=True))])
            os.kill(os.getpid(), signal.SIGKILL)
        return sent

    engines.Engine.generate, job.Job._send = then_kill_the_engine, then_kill_the_job


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_is_killed_in_a_rollout_and_the_job_in_a_sync(
    model, tmp_path, monkeypatch, engine
):
    common = rl_flags(
        model,
        1,
        with_reward(tmp_path, monkeypatch),
        on_sglang(monkeypatch) if engine == "sglang" else "",
        "--fp32 --colocate --update-weight-mode delta --num-rollout 4 --lr 1e-2",
        "--sglang-server-concurrency 2 --update-weight-local-dir local --save-interval 1",
    )
    flags = [*common, "--save", "saved", "--load", "saved", "--save-hf", "hf"]
    flags += ["--save-debug-rollout-data", "{rollout_id}.pt"]
    with pytest.raises(RankFailed) as caught:
        train_rl(flags, kill_twice)
    before = str(caught.value)
    assert before.index("rollout 1:") < before.index("Restarting it.") < before.index("sample 2:")
    left = [each for each in psutil.process_iter() if each.pid in shown(before, "engine")[0]]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, 60)[1])

    after = train_rl(flags)
    assert (list(logged(before)), list(logged(after))) == ([1, 2, 3], [4])
    # At this learning rate, the weights of the rollout before would be 0.1 and more away.
    assert all(x["engine_gap"] < 1e-5 for x in (logged(before) | logged(after)).values())
    assert [x["index"] for n in range(4) for x in kept(f"{n}.pt")] == list(range(32))
    assert not any((tmp_path / "local").iterdir())
    if engine == "embedded":  # Its sampling is seeded.
        train_rl([*common, "--save-hf", "whole"])
        shutil.rmtree("hf")  # As if it had been killed in its last sync.
        assert not logged(train_rl(flags))
        assert_same_bits(*(load_file(f"{name}/model.safetensors") for name in ("hf", "whole")))
