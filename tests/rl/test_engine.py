"""The client against the embedded engine and a faulty server, and SGLang's command line."""

import asyncio
import json
import random
import shutil
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import torch
from aiohttp import web

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl import engines
from mindspeed_adapter.rl.engine import client, embedded, sampling, sglang
from mindspeed_adapter.rl.engine.client import Client, EngineDown
from tests.support.ranks import free_port
from tests.support.rl import glm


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


def test_every_route_needs_the_key(engine):
    routes = [(x.method, x.resource.canonical) for x in engine.application("key").router.routes()]
    assert len(routes) > 7
    for headers in ({}, {"Authorization": "Bearer other"}):
        with httpx.Client(base_url=engine.client.url, headers=headers, trust_env=False) as stranger:
            assert {stranger.request(*route).status_code for route in routes} == {401}
    assert engine.client.is_healthy()


def assert_from(model, prompt, reply, temperature=1.0):
    logits = model(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 : -1]
    wanted = (logits / temperature).log_softmax(1)[range(len(reply.tokens)), reply.tokens]
    assert reply.log_probabilities == pytest.approx(wanted.tolist(), abs=1e-5)


def test_requests_share_cached_passes_and_equal_lone_ones(engine):
    shapes = []
    engine.model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    prompts = [list(range(4, 5 + n)) for n in range(8)]

    def ask(n):
        options = {"temperature": 0.7, "stop_token_ids": [3], "sampling_seed": n}
        return engine.client.generate(prompts[n], 0, max_new_tokens=5 + n, **options)

    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(ask, range(8)))
    assert max(rows for rows, _ in shapes) > 1
    assert sum(rows * (width == 1) for rows, width in shapes) >= sum(
        len(r.tokens) - 1 for r in replies
    )
    assert {reply.is_truncated for reply in replies} == {True, False}
    for n, reply in enumerate(replies):
        assert_from(engine.model, prompts[n], reply, 0.7)
        assert reply.tokens == ask(n).tokens
        assert reply.is_truncated != (reply.tokens[-1] in (0, 3))
        assert not {0, 3} & set(reply.tokens[:-1])
        assert len(reply.text.split()) == len(reply.tokens)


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


def test_weights_change_only_on_a_load(engine, model, tmp_path):
    other = glm(tmp_path / "other", std=0.2, has_draft=True)
    with open(f"{engine.folder}/model.safetensors", "r+b") as file:  # In place, as a receiver does.
        file.write((other / "model.safetensors").read_bytes())
    before, after = embedded.load_model(str(model)), embedded.load_model(str(other))
    assert_from(before, [1, 5], engine.client.generate([1, 5], 0, max_new_tokens=4))
    engine.client.load(engine.folder, 1)
    assert_from(after, [1, 5], engine.client.generate([1, 5], 1, max_new_tokens=4))
    with pytest.raises(EngineDown, match="version 1, not 2"):
        engine.client.generate([1, 5], 2, max_new_tokens=4)
    with pytest.raises(EngineDown, match="refused /update_weights_from_disk"):
        engine.client.load(str(tmp_path / "absent"), 2)
    assert not engine.is_going.is_set()


def test_only_sglangs_routes_and_only_good_requests(engine):
    assert {route.resource.canonical for route in engine.application("key").router.routes()} == {
        "/generate",
        "/pause_generation",
        "/continue_generation",
        "/flush_cache",
        "/update_weights_from_disk",
        "/health_generate",
        "/model_info",
    }
    bad = [([], {}), ([25], {}), (["1"], {}), ([1], {"top_p": 0}), ([1], {"max_new_tokens": 64})]
    for prompt, options in bad:
        with pytest.raises(AdapterError, match="refused /generate: 400") as caught:
            engine.client.generate(prompt, 0, **{"max_new_tokens": 1} | options)
        assert caught.type is AdapterError  # No restart would help.
    assert engine.client.http.post("/generate", content=b"{").status_code == 400
    assert engine.client.is_healthy()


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
        assert faulty.generate([1], 0).tokens == [7]
        for message in ("4 times, last with 500", "aborted a request 4 times", "did not answer"):
            with pytest.raises(EngineDown, match=message):
                faulty.generate([1], 0)
    start = time.monotonic()
    with pytest.raises(EngineDown, match="ConnectError"):
        faulty.generate([1], 0)
    assert time.monotonic() - start < 5
    assert not faulty.is_healthy()


def test_only_a_silent_engine_is_restarted_and_never_after_the_job():
    turn, application = asyncio.Lock(), web.Application()

    async def in_turn(request):
        (tenths,) = (await request.json())["input_ids"]
        async with turn:
            await asyncio.sleep(tenths / 10)
        info = {"finish_reason": {"type": "stop"}, "weight_version": "0"}
        scored = {"output_token_logprobs": [[-1.0, tenths, None]]}
        return web.json_response({"text": "a", "meta_info": info | scored})

    application.router.add_post("/generate", in_turn)
    engine = engines.Engine(Namespace(rollout_engine="sglang", rollout_timeout=1), [], "")
    engine.version, engine.is_closed = 0, True  # With no nodes, a restart would be an IndexError.
    with serving(application, timeout=1) as engine.client:
        queue = [1, 2, 3, 2, 1, 3, 2]
        replies = engine.generate([{"prompt": [tenths]} for tenths in queue])
        assert [reply.tokens[0] for reply in replies] == queue
        with pytest.raises(EngineDown, match="finished no request"):
            engine.generate([{"prompt": [0]}, {"prompt": [15]}])


def test_sglangs_flags_are_split_off_and_translated():
    words = "--lr 1 --sglang-dp-size 2 --sglang-enable-dp-attention --swiglu --sglang-dp-size=4"
    words += " --sglang-update-weight-delta-read-workers 4 --sglang-cuda-graph-bs 1 2"
    others, options = sglang.split_options([*words.split(), "--sglang-disable-cuda-graph"])
    assert " ".join(others) == "--lr 1 --swiglu --sglang-update-weight-delta-read-workers 4"
    assert " ".join(sglang.command_line(options, "0.5.10.post1", "npu")) == (
        "--device npu --attention-backend ascend --dp-size 4 --enable-dp-attention "
        "--cuda-graph-bs 1 2 --disable-cuda-graph"
    )
    assert " ".join(sglang.command_line(options, "1.0.1", "cuda")) == (
        "--disable-decode-cuda-graph --disable-prefill-cuda-graph --cuda-graph-bs 1 2 "
        "--attn-dp-size 4"
    )
    with pytest.raises(AdapterError, match="may decode greedily"):
        sglang.command_line({"speculative-algorithm": ["EAGLE"]}, "0.5.10.post1", "npu")
    with pytest.raises(AdapterError, match="replaces"):
        sglang.command_line(options | {"attn-dp-size": ["2"]}, "1.0.1", "cuda")
    with pytest.raises(AdapterError, match="comes from --rollout-num-gpus-per-engine"):
        sglang.split_options(["--sglang-tp-size", "2"])
