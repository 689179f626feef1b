"""The embedded engine's batches, the client against faulty servers, and SGLang's command line."""

import asyncio
import copy
import json
import random
import shutil
import threading
import time
import weakref
from argparse import Namespace
from contextlib import contextmanager

import pytest
import torch
from aiohttp import web

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl import engines
from mindspeed_adapter.rl.engine import client, embedded, sampling, sglang
from mindspeed_adapter.rl.engine.client import Client, NoReply
from tests.rl.test_contract import ADMIN, assert_from
from tests.support.ranks import free_port


@contextmanager
def serving(application, timeout=60):
    loop, runner, port = asyncio.new_event_loop(), web.AppRunner(application), free_port()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield Client(f"http://127.0.0.1:{port}", timeout, "key")
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@pytest.fixture
def engine(model, tmp_path):
    engine = embedded.Engine(str(shutil.copytree(model, tmp_path / "served")), "0")
    with serving(engine.application("key")) as engine.client:
        yield engine


def test_every_route_is_in_the_contract(engine):
    routes = {x.resource.canonical[1:] for x in engine.application("key").router.routes()}
    assert routes == {*ADMIN, "generate", "health_generate", "model_info", "server_info"}


def ask(client, prompt, **params):
    body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
    return client.generate(body | {"return_routed_experts": True}, 0)


async def together(work):
    return await asyncio.gather(*work)


def test_requests_share_cached_passes_and_equal_lone_ones(engine, model):
    shapes = []
    engine.model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    prompts = [list(range(4, 5 + n)) for n in range(8)]

    def one(n):
        options = {"temperature": 0.7, "stop_token_ids": [3], "sampling_seed": n}
        return ask(engine.client, prompts[n], max_new_tokens=5 + n, **options)

    replies = asyncio.run(together(map(one, range(8))))
    assert max(rows for rows, _ in shapes) > 1
    decoded = sum(rows * (width == 1) for rows, width in shapes)
    assert decoded >= sum(len(reply["output_ids"]) - 1 for reply in replies)
    assert {x["meta_info"]["finish_reason"]["type"] for x in replies} == {"stop", "length"}
    for n, reply in enumerate(replies):
        assert_from(model, reply, prompts[n], 0.7)
        alone = asyncio.run(one(n))
        assert reply["output_ids"] == alone["output_ids"]
        assert reply["meta_info"]["routed_experts"] == alone["meta_info"]["routed_experts"]


def test_releasing_frees_the_weights(engine):
    weights = weakref.ref(engine.model)
    asyncio.run(engine.client.pause(release=True))
    assert weights() is None


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "shares"),
    [
        (1, 1, -1, [0.1, 0.5, 0.15, 0.25]),
        (1, 0.7, -1, [0, 2 / 3, 0, 1 / 3]),
        (1, 1, 3, [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
        (0, 1, -1, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(temperature, top_p, top_k, shares):
    logits, count = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), 20_000
    request = sampling.Request([], 1, temperature, top_p, top_k, set(), random.Random(0))
    chosen, scores = sampling._sample(logits.expand(count, -1), [request] * count)
    assert (chosen.bincount(minlength=4) / count).tolist() == pytest.approx(shares, abs=0.012)
    torch.testing.assert_close(scores, logits[chosen])


def scripted(*steps):
    """A server whose replies are statuses, reasons to finish, or None for silence."""
    steps = list(steps)

    async def generate(request):
        if (step := steps.pop(0)) is None:
            await asyncio.sleep(1)
        if not isinstance(step, str):
            return web.Response(status=step or 200)
        info = {"finish_reason": {"type": step}, "weight_version": "0"}
        found = {"text": "a", "meta_info": info | {"output_token_logprobs": [[-1.0, 7, None]]}}
        return web.Response(text=json.dumps(found))

    application = web.Application()
    application.router.add_post("/generate", generate)
    return application


def test_retries_are_bounded(monkeypatch):
    monkeypatch.setattr(client, "PAUSE", 0.001)
    steps = (503, 429, "abort", "stop", *[500] * 4, *["abort"] * 4, None)
    with serving(scripted(*steps), timeout=0.5) as faulty:
        assert asyncio.run(faulty.generate({}, 0))["text"] == "a"
        for message in ("4 times, last with 500", "aborted a request 4 times"):
            with pytest.raises(NoReply, match=message):
                asyncio.run(faulty.generate({}, 0))
        with pytest.raises(NoReply, match="did not answer within"):
            asyncio.run(client.request("POST", f"{faulty.url}/generate", 0.2))
    start = time.monotonic()
    with pytest.raises(NoReply, match="ClientConnectorError"):
        asyncio.run(faulty.generate({}, 0))
    assert time.monotonic() - start < 5
    assert not asyncio.run(faulty.is_healthy())


def test_only_a_silent_engine_is_restarted_and_once_for_all_its_requests():
    turn, application = asyncio.Lock(), web.Application()

    async def in_turn(request):
        (tenths,) = (await request.json())["input_ids"]
        async with turn:
            await asyncio.sleep(tenths / 10)
        info = {"finish_reason": {"type": "stop"}, "weight_version": "0"}
        scored = {"output_token_logprobs": [[-1.0, tenths, None]]}
        return web.json_response({"text": "a", "meta_info": info | scored})

    application.router.add_post("/generate", in_turn)
    settings = {"rollout_engine": "sglang", "rollout_timeout": 1, "sglang_server_concurrency": 9}
    engine, starts = engines.Engine(Namespace(**settings), [], ""), []

    async def restart():
        starts.append(engine.client)
        await asyncio.sleep(1.5)
        engine.client = copy.copy(engine.client)

    async def work():
        queue = [1, 2, 3, 2, 1, 3, 2]
        replies = await together(engine.generate({"input_ids": [tenths]}) for tenths in queue)
        assert [x["meta_info"]["output_token_logprobs"][0][1] for x in replies] == queue
        assert not starts
        with pytest.raises(NoReply, match="finished no request"):
            await together(engine.generate({"input_ids": [11]}) for _ in range(2))
        assert len(starts) == engines.RESTARTS

    engine._start = restart
    with serving(application) as engine.client:
        asyncio.run(work())


def command_line(words, release="1.0.1", platform="cuda", **settings):
    others, options = sglang.split_options(words.split())
    off = dict.fromkeys(("trust_remote_code", "use_rollout_routing_replay", "offload_rollout"))
    args = Namespace(**off | {"rollout_num_gpus_per_engine": 8, "sglang": options} | settings)
    return " ".join([*others, "|", *sglang.command_line(args, release, platform)])


def test_sglangs_flags_are_split_off_and_translated():
    words = "--lr 1 --sglang-dp-size 2 --sglang-enable-dp-attention --swiglu --sglang-dp-size=4"
    words += " --sglang-server-concurrency 4 --sglang-cuda-graph-bs 1 2 --sglang-disable-cuda-graph"
    assert command_line(words, "0.5.10.post1", "npu") == (
        "--lr 1 --swiglu --sglang-server-concurrency 4 | --device npu --attention-backend ascend "
        "--dp-size 4 --enable-dp-attention --cuda-graph-bs 1 2 --disable-cuda-graph --tp-size 8"
    )
    assert command_line(words).endswith(
        "| --disable-decode-cuda-graph --disable-prefill-cuda-graph --cuda-graph-bs-decode 1 2 "
        "--tp-size 8 --attn-dp-size 4"
    )
    assert command_line("--sglang-pipeline-parallel-size 2 --sglang-dp-size 2").endswith(
        "tp-size 2"
    )
    assert command_line("", trust_remote_code=True, offload_rollout=True) == (
        "| --trust-remote-code --enable-memory-saver --tp-size 8"
    )
    with pytest.raises(AdapterError, match="may decode greedily"):
        command_line("--sglang-speculative-algorithm EAGLE", "0.5.10.post1", "npu")
    for given, message in {
        f"{words} --sglang-attn-dp-size 2": "replaces",
        "--sglang-tp-size 2": "comes from --rollout-num-gpus-per-engine",
        "--sglang-pp-size 3": "must divide",
        "--sglang-router-port 1": "no router",
        "--router-policy random": "no router",
    }.items():
        with pytest.raises(AdapterError, match=message):
            command_line(given)


def test_an_engine_that_frees_its_memory_has_no_expandable_segments(monkeypatch):
    monkeypatch.setenv(name := "PYTORCH_NPU_ALLOC_CONF", "a:1,expandable_segments:True")
    for frees in (True, False):
        environ = sglang.environment(Namespace(offload_rollout=frees), "npu", "10.0.0.1")
        assert environ[name] == f"a:1,expandable_segments:{not frees}"
        assert environ["SGLANG_HOST_IP"] == "10.0.0.1"
