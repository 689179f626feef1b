"""What RL relies on an engine to do and to refuse. SGLang's server and ours take the same test."""

import asyncio
import base64
import os
import shutil
import sys
import time
from argparse import Namespace

import httpx
import numpy
import psutil
import pytest
import torch

from examples.tiny_glm import glm
from mindspeed_adapter.rl import truncation
from mindspeed_adapter.rl.engine import sglang
from mindspeed_adapter.rl.engine.client import KEY_VARIABLE, Client, NoReply, Refused, room
from mindspeed_adapter.rl.engine.process import Process
from tests.peers.environments import python_of
from tests.rl.formulas import load
from tests.support.ranks import free_port, run_ranks
from tests.support.training import words

KEY = "0123456789abcdef" * 4
SETTINGS = {"use_rollout_routing_replay": True, "offload_rollout": True, "trust_remote_code": False}
SETTINGS |= {"rollout_num_gpus_per_engine": 1, "sglang": {"grammar-backend": ["none"]}}
ADMIN = ("pause_generation", "continue_generation", "flush_cache", "update_weights_from_disk")
ADMIN += ("release_memory_occupation", "resume_memory_occupation")


@pytest.fixture(
    scope="module", params=["embedded", pytest.param("sglang", marks=pytest.mark.across)]
)
def engine(request, model, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("engine"), free_port()
    served = shutil.copytree(model, folder / "served")
    python, command, args = (
        sys.executable,
        ["mindspeed_adapter.rl.engine.embedded"],
        Namespace(**SETTINGS),
    )
    if request.param == "sglang":
        args.sglang_python = str(python_of("sglang"))
        python, options = sglang.checked(args, "cpu")
        command = ["sglang.launch_server", *options, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    command += words(f"--host 127.0.0.1 --port {port} --weight-version 0 --dtype float32")
    environ = sglang.environment(args, "cpu", "127.0.0.1") | {KEY_VARIABLE: KEY}
    environ |= {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    process = Process(python, [*command, "--model-path", str(served)], environ, folder / "log")
    client = Client(f"http://127.0.0.1:{port}", 60, KEY)
    try:
        while not asyncio.run(client.is_healthy()):
            assert not process.failure()
            time.sleep(0.5)
        yield Namespace(client=client, process=process, folder=served, kind=request.param)
    finally:
        process.end()


def ask(engine, prompt=(1, 5), version=0, more=None, **params):
    body = {"input_ids": list(prompt), "sampling_params": {"max_new_tokens": 8} | params}
    return asyncio.run(
        engine.client.generate(body | {"return_logprob": True} | (more or {}), version)
    )


def assert_from(folder, reply, prompt=(1, 5), temperature=1.0):
    scores, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    assert list(tokens) == reply["output_ids"]
    logits = load(folder)(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    wanted = (logits / temperature).log_softmax(1)[range(len(tokens)), tokens]
    assert scores == pytest.approx(wanted.tolist(), abs=1e-5)
    return logits / temperature


def test_only_health_needs_no_key_and_the_key_shows_nowhere(engine):
    routes = [("POST", name) for name in ("generate", *ADMIN)]
    routes += [("GET", "model_info"), ("GET", "server_info")]
    for headers in ({}, {"Authorization": "Bearer other"}):
        with httpx.Client(base_url=engine.client.url, headers=headers, trust_env=False) as stranger:
            assert {stranger.request(*route, json={}).status_code for route in routes} == {401}
            assert stranger.get("health_generate").status_code == 200
    main = psutil.Process(engine.process.main.pid)
    assert not any(KEY in " ".join(x.cmdline()) for x in (main, *main.children(recursive=True)))
    assert KEY not in engine.process.log.read_text()


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ([], {}),
        (["1"], {}),
        ([1] * 59, {"max_new_tokens": 1}),
        ([1, 5], {"max_new_tokens": 63}),
        *(([1], {name: x}) for name, x in [("top_p", 0), ("top_p", 1.5), ("top_k", 0)]),
        *(([1], {name: -2}) for name in ("top_k", "temperature", "max_new_tokens", "no_such")),
    ],
)
def test_bad_requests_are_refused(engine, prompt, params):
    with pytest.raises(Refused, match="400"):
        ask(engine, prompt, **params)


def test_all_the_room_can_be_used(engine):
    size = asyncio.run(engine.client.context_length())
    assert (size, room(size, 59)) == (64, 0)
    for length in (2, 58):
        reply = ask(engine, [1] * length, max_new_tokens=room(size, length), ignore_eos=True)
        assert length + len(reply["output_ids"]) == 63
        assert reply["meta_info"]["finish_reason"]["type"] == "length"


def test_stops_stay_in_the_response(engine):
    options = {"temperature": 0, "no_stop_trim": True, "skip_special_tokens": False}
    whole = ask(engine, ignore_eos=True, **options)
    tokens, texts = whole["output_ids"], whole["text"].split()
    at = next(n for n in range(1, 8) if not any(texts[n] in text for text in texts[:n]))
    for stop in ({"stop_token_ids": [tokens[at]]}, {"stop": [texts[at], "never"]}):
        reply = ask(engine, **options, **stop)
        assert (reply["output_ids"], reply["text"].split()) == (tokens[: at + 1], texts[: at + 1])
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"
    assert ask(engine, temperature=0, stop=texts[at])["text"].split() == texts[:at]


def nucleus_sizes(logits, settings):
    torch.distributed.init_process_group("gloo")
    args = Namespace(rollout_top_p=settings["top_p"], rollout_top_k=settings["top_k"])
    return truncation.floors(args, logits, None, torch.distributed.group.WORLD)


@pytest.mark.parametrize("settings", [{"top_p": 0.6, "top_k": 20}, {"top_p": 0.9, "top_k": 3}])
def test_scores_ignore_the_truncation_that_the_trainer_rebuilds(engine, model, settings):
    more = {"return_sampling_mask": True} if engine.kind == "sglang" else {}
    reply = ask(engine, more=more, temperature=0.7, max_new_tokens=40, ignore_eos=True, **settings)
    logits = assert_from(model, reply, temperature=0.7).detach()
    ((floors, _),) = run_ranks(1, nucleus_sizes, logits, settings).results
    kept = [row.nonzero()[:, 0].tolist() for row in logits >= floors[:, None]]
    assert all(token in own for token, own in zip(reply["output_ids"], kept, strict=True))
    assert 1 < max(map(len, kept)) < 20
    if more:
        assert list(map(sorted, reply["meta_info"]["output_token_sampling_mask"])) == kept


def test_routed_experts_are_the_models(engine, model):
    reply, theirs, chosen = ask(engine, more={"return_routed_experts": True}), load(model), []
    theirs.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, x: chosen.append(x[1]))
    theirs(torch.tensor([[1, 5, *reply["output_ids"][:-1]]]))
    found = numpy.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), numpy.int32)
    assert numpy.sort(found.reshape(-1, 2, 2)[:, 1]).tolist() == chosen[0].sort().values.tolist()


def test_weights_change_only_on_a_load(engine, model, tmp_path):
    other, client = glm(tmp_path / "other", std=0.2, has_draft=True), engine.client
    with open(engine.folder / "model.safetensors", "r+b") as file:  # In place, as a receiver does.
        file.write((other / "model.safetensors").read_bytes())
    assert_from(model, ask(engine))
    asyncio.run(client.pause(release=True))
    asyncio.run(client.load(str(engine.folder), 1, is_released=True))
    assert_from(other, ask(engine, version=1))  # No cached prefix is left, either.
    with pytest.raises(NoReply, match="version 1, not 2"):
        ask(engine, version=2)
    asyncio.run(client.pause())
    with pytest.raises(NoReply, match="update_weights_from_disk refused"):
        asyncio.run(client.load(str(tmp_path), 2))
    body = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}}
    with pytest.raises(TimeoutError):  # It stays paused.
        asyncio.run(asyncio.wait_for(client.generate(body, 1), 2))


def test_it_ends_with_its_host(engine):
    main = psutil.Process(engine.process.main.pid)
    family = [main, *main.children(recursive=True)]
    os.dup2(
        os.open(os.devnull, os.O_WRONLY), engine.process.main.stdin.fileno()
    )  # As a death does.
    alive = psutil.wait_procs(family, 10)[1]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
