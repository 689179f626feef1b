"""The launcher on a private Ray cluster: its loop, its failures, and what it refuses."""

import functools
import itertools
import os
import shutil
import socket
from argparse import Namespace
from statistics import fmean

import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.tiny_glm import glm, write_task
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl import cluster, job, loop, options
from mindspeed_adapter.rl.actors import SCRATCH
from mindspeed_adapter.rl.sync import parts
from tests.rl.jobs import assert_same_bits, exported, kept, show, shown, train_rl, with_reward
from tests.support.python import write_files
from tests.support.ranks import RankFailed, run_ranks
from tests.support.rl import logged, rl_flags
from tests.support.training import LLAMA, TINY, pretrain, words

SHOWN = ("prompt", "response", "label", "reward")


def settings(actor):
    return torch.get_num_threads(), os.environ["HF_HOME"]


def check_sockets_at_each_sync():
    sync = job.Job.sync

    def checked(self, version):
        figures = sync(self, version)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        for process in family:
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert "dashboard.py" not in " ".join(process.cmdline())
                for each in process.net_connections():
                    is_local = each.laddr.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1")
                    assert is_local or each.status != "LISTEN", (process.cmdline()[:3], each)
                print("process", process.pid)
        show("workers", ray.get([x.__ray_call__.remote(settings) for x in self.ranks + self.hosts]))
        return figures

    job.Job.sync = checked


def test_a_run_on_loopback_leaves_only_its_checkpoint(model, tmp_path, monkeypatch):
    flags = rl_flags(
        model,
        1,
        with_reward(tmp_path, monkeypatch),
        "--fp32 --update-weight-mode delta --rollout-temperature 0.7 --eval-interval 1",
        ["--eval-prompt-data", "few", write_task(tmp_path / "few.jsonl", 40)],
        ["--save", tmp_path / "saved", "--sglang-dp-size", 2],
        ["--update-weight-local-dir", tmp_path / "local"],
        "--colocate --rollout-top-p 0.9 --use-rollout-routing-replay --use-tis --async-save",
        "--save-hf hf --save-debug-rollout-data samples/{rollout_id}.pt --save-interval 1",
        "--use-tensorboard --tb-project-name mine --use-wandb --wandb-mode offline",
        "--wandb-project mine --wandb-group tiny --wandb-key not-to-be-stored",
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    write_files(tmp_path / "local", {f"{SCRATCH}killed.lock": "", f"{SCRATCH}killed/copy": ""})
    log = train_rl(flags, check_sockets_at_each_sync)
    rollouts = logged(log)
    assert (list(rollouts), list(logged(log, "eval few"))) == ([1, 2], [0, 1, 2])
    assert logged(log, "start")[0]["density"] == 0
    for figures in rollouts.values():  # In the second, the engine has the updated weights.
        assert figures["engine_gap"] < 1e-5
        assert figures["grad_norm"] > 0
    assert [figures["density"] > 0 for figures in logged(log, "sync").values()] == [True, True]
    assert shown(log, "workers")[0] == [[2, str(tmp_path / "hub")]] * 2
    assert log[: log.index("rollout 1: ")].count("\n") - log.count("process ") / 3 <= 50
    first = kept(tmp_path / "samples/0.pt")
    assert logged(log, "sample")[1] == {name: first[0][name] for name in SHOWN}
    assert rollouts[1]["reward"] == pytest.approx(fmean(x["reward"] for x in first))
    assert len(kept(tmp_path / "samples/eval_1.pt")) == 3
    (events,) = (tmp_path / "tensorboard_log/mine").iterdir()
    curve = EventAccumulator(str(events)).Reload().Scalars("rollout/reward")
    assert {x.step: x.value for x in curve} == {n: x["reward"] for n, x in rollouts.items()}
    (record,) = (tmp_path / "wandb").glob("offline-run-*/*.wandb")
    assert all(x in record.read_bytes() for x in (b"rollout/reward", b"eval/few/reward", b"tiny_"))
    stored = [record, *(x for x in (tmp_path / "saved").rglob("*") if x.is_file())]
    assert not any(b"not-to-be-stored" in path.read_bytes() for path in stored)
    assert "and not --sglang-dp-size" in log and "/generate" not in log
    assert not any((tmp_path / "local").iterdir())
    started = {int(line.split()[1]) for line in log.splitlines() if line.startswith("process ")}
    alive = [p for p in psutil.process_iter() if p.pid in started]
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(alive, 10)[1])
    assert_same_bits(load_file(tmp_path / "hf/model.safetensors"), exported(tmp_path / "saved", 2))


def refusals(flags, cases):
    import sys

    from megatron.training.global_vars import destroy_global_vars, unset_global_variables

    messages = []
    for case in cases:
        sys.argv = ["train_rl", *flags, *words(case)]
        with pytest.raises(AdapterError) as caught:
            loop.main()
        messages.append(str(caught.value))
        assert not ray.is_initialized()
        unset_global_variables()
        destroy_global_vars()
    return messages


def test_bad_flags_are_refused_before_ray_starts(model):
    cases = {
        "--kl-coef 0.1 --kl-loss-coef 1 --use-dynamic-batch-size": "3 problems",
        "--num-steps-per-rollout 3": "A rollout has 8 samples",
        "--n-samples-per-prompt 0": "must be at least 1",
        "--rollout-temperature nan": "must be at least",
        "--rollout-num-gpus-per-engine 12": "multiple of --num-gpus-per-node 8",
        "--update-weight-transport disk": "--update-weight-delta-dir need each other",
        "--overlap-param-gather --mock-data": "Weights must be whole",
        "--colocate --actor-num-gpus-per-node 3 --rollout-num-gpus-per-engine 2": "to divide",
        "--partial-rollout --loss-type sft_loss": "--partial-rollout is not supported here. Each",
        "--rm-type best": "There is no reward 'best'",
        "--rm-type remote_rm": "needs an --rm-url",
        "--rm-type ifbench": "pip install ifbench",
        "--group-rm": "--group-rm needs --custom-rm-path",
        "--wandb-project mine": "--wandb-project needs --use-wandb",
        "--rollout-top-k 0": "A top-k is at least 1",
        "--over-sampling-batch-size 3": "at least --rollout-batch-size",
        "--apply-chat-template-kwargs [1]": "is a JSON object",
        "--save-hf {step}": "The only braces",
        f"--save-hf {model.parent}": "holds this run's checkpoints",
        f"--save-hf {model}/config.json": "holds other files",
        "--rollout-max-prompt-len 4": "no prompts within --rollout-max-prompt-len",
        "--metadata-key extra": "no column 'extra'",
        "--custom-generate-function-path builtins.getattr": "must name a function(args, sample, s",
        "--custom-generate-function-path re.sub": "async def",
        "--tensor-model-parallel-size 2": "world size is 1",
        "--hidden-size 32": "contradicts",
        "--num-layers 1": "as it is, with --num-layers 2",
        "--rotary-base 100": "as it is, with --rotary-base 1000000",
        "--moe-router-topk 3": "as it is, with --moe-router-topk 2",
        "--moe-router-force-load-balancing": "Engines would route otherwise",
        "--hidden-dropout=0.1": "must be 0 in RL",
        "--moe-router-bias-update-rate 1e-3": "must be 0 in RL",
        "--log-interval 100": "RL logs every rollout",
        "--ref-load absent": "holds no checkpoint",
        f"--save {model.parent}{options.RAYS_COPY}saved": "--working-dir",
        "--tokenizer-type NullTokenizer": "--hf-checkpoint's tokenizer",
        "--sglang-port 1": "Ray's placement",
        "--eval-prompt-data one": "takes pairs",
        "--eval-prompt-data one a.jsonl one b.jsonl": "one name twice",
        "--eval-prompt-data one absent.jsonl": "no file found at absent.jsonl",
        "--rollout-max-response-len 60": "do not fit",
        "--custom-rm-path absent.score": "must name a function",
    }
    (messages,) = run_ranks(1, refusals, rl_flags(model, 1), list(cases)).results
    for message, wanted in zip(messages, cases.values(), strict=True):
        assert wanted in message


def test_pretraining_refuses_rl_flags():
    with pytest.raises(RankFailed, match=r"--use-tis: only `-m mindspeed_adapter\.train_rl`"):
        pretrain(1, TINY, LLAMA, "--mock-data --use-tis")


def on_pretend_devices(resource, layout):
    """Ray counts devices that are declared to it, whether or not they exist."""
    from mindspeed_adapter import platforms

    name = next(name for name, each in cluster.RESOURCES.items() if each == resource)
    runtime = type("Runtime", (), {"device_count": staticmethod(lambda: 6)})
    platforms.current = lambda: type("Platform", (), {"name": name, "runtime": runtime})
    with cluster.connected(6):
        with pytest.raises(AdapterError, match=rf"needs 8 of Ray's {resource}.*have \[6\]"):
            cluster.Placement([(4, None)] * 2, resource)
        with pytest.raises(AdapterError, match=r"needs 2 .* labelled site=far have \[\]"):
            cluster.Placement([(3, None), (2, "site=far")], resource)
        held = job.Job.__new__(job.Job)
        here = f"ray.io/node-id={ray.get_runtime_context().get_node_id()}"
        held.resource, held.args = resource, Namespace(**layout, rollout_node_label=here)
        held._place()
        return held._devices(), held._environments()


@pytest.mark.slow
@pytest.mark.parametrize("resource", ["NPU", "GPU"])
@pytest.mark.parametrize("colocate", [False, True])
def test_ranks_and_engines_get_their_devices(resource, colocate):
    layout = {"actor_num_nodes": 2, "actor_num_gpus_per_node": 2, "world_size": 4}
    layout |= {"rollout_num_gpus": 6 if colocate else 2, "rollout_num_gpus_per_engine": 2}
    layout |= {"colocate": colocate, "num_gpus_per_node": 2, "actor_node_label": None}
    ((engines, ranks),) = run_ranks(1, on_pretend_devices, resource, layout).results
    (visible,) = {environ[cluster.VISIBLE[resource]] for environ in ranks}
    *guests, apart = engines
    assert sorted([*visible.split(","), *apart]) == list("012345")
    assert ",".join(sorted(itertools.chain(*guests))) == visible * colocate
    assert sorted(environ["LOCAL_RANK"] for environ in ranks) == list("0123")


def set_encoding(rank, encoding):
    rank.encoder._encoding = encoding


def damage(kind, folder, earlier):
    first, *_, last = sorted(folder.iterdir())
    if kind == "corrupt":
        first.write_bytes(first.read_bytes()[:-1] + b"?")
    elif kind == "truncated":
        first.write_bytes(first.read_bytes()[:40])
    elif kind == "missing":
        last.unlink()
    elif kind == "repeated":
        shutil.copy(first, folder / "again.delta")
    elif kind == "out of order":
        shutil.rmtree(folder)
        shutil.copytree(earlier, folder)


FAULTS = ("corrupt", "truncated", "missing", "repeated", "out of order", "engine", "host's copy")
PLAN = [*itertools.product(("nccl", "disk"), parts.ENCODINGS), *(("disk", f) for f in FAULTS)]


def follow_the_plan(shared):
    """Each rollout's sync takes the next transport, and its encoding or its fault."""
    sync, wait_for, job.LAG = job.Job.sync, job.wait_for, 1

    def planned(self, version):
        transport, event = PLAN[max(version - 1, 0)]
        self.shared = shared if transport == "disk" else None
        self.args.update_weight_delta_keep_files = True
        if event in parts.ENCODINGS:
            ray.get([rank.__ray_call__.remote(set_encoding, event) for rank in self.ranks])
        elif event == "engine":
            ray.get(self.hosts[0].end_engine.remote())
        elif event == "host's copy":
            with open(f"{self.engines[0].folder}/model.safetensors", "r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(b"rot!")
        else:

            def then_damage(calls):
                job.wait_for, results = wait_for, wait_for(calls)
                damage(event, shared / f"weight_v{version:06d}", shared / "weight_v000005")
                return results

            job.wait_for = then_damage
        return sync(self, version)

    job.Job.sync = planned


@pytest.mark.slow
def test_engines_hold_the_trainers_bits_through_every_transport_fault_and_resume(
    tmp_path, monkeypatch
):
    model, saved = glm(tmp_path / "model", torch.bfloat16), tmp_path / "saved"
    write_task(tmp_path / "task.jsonl")
    flags = rl_flags(
        model,
        2,
        with_reward(tmp_path, monkeypatch),
        f"--pipeline-model-parallel-size 2 --num-rollout {len(PLAN)} --lr 2e-5 --rollout-shuffle",
        "--update-weight-mode delta --update-weight-buffer-size 8192 --use-kl-loss",
        "--rollout-num-gpus 2 --save-hf served/{rollout_id}",
        "--optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer",
        ["--save", saved, "--load", saved, "--save-interval", 1],
    )
    log = train_rl(flags, functools.partial(follow_the_plan, tmp_path / "shared"))
    figures = logged(log, "sync")
    wanted = {done: exported(saved, done) for done in figures}
    for done, theirs in wanted.items():
        assert_same_bits(load_file(f"served/{done - 1}/model.safetensors"), theirs)
    for step, (_, event) in enumerate(PLAN, 1):
        is_delta = event in (*parts.ENCODINGS, "engine")
        assert 0 < figures[step]["density"] < 0.3 if is_delta else figures[step]["density"] == 1
    assert (log.count("Sending all weights"), log.count("Restarting it")) == (len(FAULTS) - 1, 1)

    # Resumed three rollouts back and for another length, it repeats two of them bit for bit.
    step = len(PLAN) - 3
    resuming = words(
        f"--ckpt-step {step} --num-rollout {step + 2} --save",
        [tmp_path / "again"],
        "--save-hf again_{rollout_id}",
    )
    again = train_rl([*flags, *resuming])
    assert "is not what it builds on" in again
    for done, found in logged(again).items():
        assert_same_bits(load_file(f"again_{done - 1}/model.safetensors"), wanted[done])
        assert all(found[x] == logged(log)[done][x] for x in ("reward", "kl"))
    assert list(logged(again)) == [step + 1, step + 2]


def end_a_rank():
    sync = job.Job.sync

    def then_end(self, version):
        figures = sync(self, version)
        print("engine at", self.engines[0].client.url.rpartition(":")[2])
        ray.kill(self.ranks[0])
        return figures

    job.Job.sync = then_end


@pytest.mark.slow
def test_a_lost_trainer_ends_the_job_and_its_engines(model, tmp_path):
    folders = ["--update-weight-local-dir", tmp_path, "--update-weight-delta-dir", tmp_path]
    flags = rl_flags(model, 1, "--update-weight-transport disk", folders)
    with pytest.raises(RankFailed, match="error: A trainer or an engine's host was lost") as caught:
        train_rl(flags, end_a_rank)
    assert logged(str(caught.value), "start")[0]["density"] == 1  # The default mode is full.
    port = int(str(caught.value).partition("engine at ")[2].split()[0])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    assert not any(tmp_path.iterdir())
