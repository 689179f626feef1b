"""Users' generate, reward and filter functions, written as for slime."""

import asyncio
import time
from argparse import Namespace
from contextlib import closing

import pytest
from aiohttp import web
from transformers import AutoTokenizer

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.patches.training.rl import feature
from mindspeed_adapter.rl.collecting import Collector
from mindspeed_adapter.rl.objective import trajectories
from mindspeed_adapter.rl.prompts import Prompt
from mindspeed_adapter.rl.rollout import GenerateState, Sample, async_rm, generate, post
from tests.rl.jobs import kept, on_sglang, train_rl
from tests.rl.test_engine import serving
from tests.support.rl import logged, rl_flags

FILTER = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
PROMPTS = [Prompt(f"max {n}", 2, n, {"seen": []}) for n in range(10)]


async def with_a_tool(args, sample, sampling_params, evaluation=False):
    """Three turns of the model. After each but the last, a tool counts the tokens so far."""
    assert not args.partial_rollout
    tokenizer = GenerateState(args).tokenizer
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    sample.tokens = tokenizer(sample.prompt, add_special_tokens=False)["input_ids"]
    mask = sample.loss_mask = []
    for turn in range(3):
        params = sampling_params | {"max_new_tokens": 2, "ignore_eos": True}
        body = {"input_ids": sample.tokens, "sampling_params": params, "return_logprob": True}
        info = (await post(url, body))["meta_info"]
        scores, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        sample.append_response_tokens(args, tokens=tokens, log_probs=scores, meta_info=info)
        if turn < 2:
            answer = tokenizer.encode(f"<user> {len(sample.tokens) % 10} <assistant>")
            sample.append_response_tokens(args, tokens=answer, trainable=False)
    sample.loss_mask, sample.metadata["evaluation"] = mask, evaluation
    return sample


async def rank_in_group(args, samples, **kwargs):
    assert all(isinstance(sample, Sample) for sample in samples)
    sums = [sum(sample.tokens) for sample in samples]
    return [{"rank": sum(other < own for other in sums)} for own in sums]


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("embedded", marks=pytest.mark.ci),
        pytest.param("sglang", marks=[pytest.mark.across, pytest.mark.slow]),
    ],
)
def test_a_job_with_tools_a_group_reward_and_a_filter(model, tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    flags = rl_flags(
        model,
        1,
        on_sglang(monkeypatch) if engine == "sglang" else "",
        f"--custom-generate-function-path {__name__}.with_a_tool --use-rollout-routing-replay",
        f"--custom-rm-path {__name__}.rank_in_group --group-rm --reward-key rank --fp32 --use-tis",
        f"--dynamic-sampling-filter-path {FILTER} --over-sampling-batch-size 60",
        "--rollout-batch-size 40 --num-epoch 1 --save-debug-rollout-data {rollout_id}.pt",
    )
    at = flags.index("--num-rollout")
    rollouts = logged(train_rl(flags[:at] + flags[at + 2 :]))
    assert list(rollouts) == [1, 2]
    for figures in rollouts.values():  # A tool's token would have a gap of about 3.
        assert figures["engine_gap"] < 1e-5 < figures["grad_norm"]
        assert (figures["reward"], figures["response_length"]) == (0.5, 12)
    samples = kept("0.pt") + kept("1.pt")
    assert len({sample["index"] for sample in samples}) == 160
    assert all(x["loss_mask"] == [1, 1, 0, 0, 0] * 2 + [1, 1] for x in samples)
    assert all(x["rollout_routed_experts"].shape == (16, 2, 2) for x in samples)


class Counting:
    """It answers 7, and takes as many hundredths of a second as `delays` gives the prompt."""

    context_length = 12

    def __init__(self, delays=()):
        self.delays, self.requests, self.finished = dict(delays), [], 0

    async def generate(self, body):
        self.requests.append(body)
        await asyncio.sleep(self.delays.get(body["input_ids"][1] - 5, 0) / 100)
        self.finished += 1
        info = {"finish_reason": {"type": "stop"}, "output_token_logprobs": [[-1.0, 12, None]]}
        return {"text": "7", "output_ids": [12], "meta_info": info}


@pytest.fixture
def collect(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    usual = {flag.dest: flag.default for flag in feature.flags}
    usual |= {"rollout_batch_size": 2, "over_sampling_batch_size": 2, "n_samples_per_prompt": 2}
    usual |= {"rollout_engine": "sglang", "sglang": {}, "engine_vocab_size": 25}

    def run(engine=None, reward="by_index", **settings):
        settings = {"custom_rm_path": reward and f"{__name__}.{reward}"} | settings
        collector = Collector(args := Namespace(**usual | settings), tokenizer)
        collector.engines = [engine or Counting()]
        with closing(collector.rewards):
            groups, taken, figures = asyncio.run(collector.collect(PROMPTS, 0))
        return groups, taken, figures, trajectories(args, groups)

    return run


async def by_index(args, sample):
    """Only the groups of odd prompts have two different rewards."""
    sample.metadata["seen"].append(sample.index)
    return sample.index % 2 * (sample.label % 2)


def knows_the_tokenizer(args, samples):
    return GenerateState(args).tokenizer.encode(samples[0].prompt)[1] > 6


def times_out(args, sample):
    raise TimeoutError("its own")


async def nothing(args, sample):
    return 0.1


def test_dropped_groups_are_replaced_from_further_prompts(collect):
    groups, taken, figures, samples = collect(dynamic_sampling_filter_path=FILTER)
    assert ([group[0].label for group in groups], taken, figures["dropped_groups"]) == (
        [1, 3],
        4,
        2,
    )
    assert [x.advantage for x in samples] == pytest.approx([-0.7071, 0.7071] * 2, abs=1e-4)
    assert [x.metadata["seen"] for x in groups[0]] == [[2], [3]] and not PROMPTS[1].metadata["seen"]
    assert collect(dynamic_sampling_filter_path=f"{FILTER}_with_fallback")[1] == 2
    with pytest.raises(AdapterError, match=r"dropped \{'zero_std': 200\} groups, and kept 0"):
        collect(reward="nothing", dynamic_sampling_filter_path=FILTER)
    assert not any(x.advantage for x in collect(reward="nothing", n_samples_per_prompt=3)[3])


def test_a_filter_has_the_tokenizer_and_a_rewards_own_time_out_is_no_score(collect):
    assert collect(dynamic_sampling_filter_path=f"{__name__}.knows_the_tokenizer")[1] == 4
    with pytest.raises(AdapterError, match="its own"):
        collect(reward="times_out")


def test_over_sampling_does_not_wait_for_the_slowest(collect):
    engine = Counting({0: 3000, 1: 5, 2: 3000})
    groups, taken, _, _ = collect(engine, over_sampling_batch_size=4)
    assert ([group[0].label for group in groups], taken, engine.finished) == ([1, 3], 4, 4)


def test_sglang_gets_seeds_only_for_deterministic_inference(collect):
    for options in ({}, {"enable-deterministic-inference": []}):
        collect(engine := Counting(), sglang=options)
        seeds = {body["sampling_params"].get("sampling_seed") for body in engine.requests}
        assert len(seeds - {None}) == 4 * len(options)


async def until_full(args, sample, sampling_params):
    while not sample.is_truncated:
        await generate(args, sample, sampling_params | {"temperature": 0.123})
    sample.response = rf"\boxed{{{sample.response_length}}}"
    sample.label, sample.remove_sample = 5, sample.index == 0
    sample.reward = await async_rm(args, sample)
    return sample


def test_turns_end_where_the_engine_has_no_room(collect, capsys):
    path = {"custom_generate_function_path": f"{__name__}.until_full", "rm_type": "math"}
    _, _, figures, samples = collect(engine := Counting(), None, **path)
    assert (figures["reward"], figures["truncated"]) == (1, 1)
    assert [x.places for x in samples[:2]] == [[], [1, 2, 3, 4, 5]]
    assert {
        len(x["input_ids"]) + x["sampling_params"]["max_new_tokens"] for x in engine.requests
    } == {11}
    assert "has temperature 0.123, which the trainer does not follow" in capsys.readouterr().out


async def changed(args, sample, sampling_params):
    vars(await generate(args, sample, sampling_params)).update(args.changes)
    return args.changes.get("returns", sample)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_mask": [1, 1]}, "changed gave a loss_mask of 2 for a response_length of 1"),
        ({"loss_mask": [0.5]}, "other values than 0 and 1"),
        ({"rollout_log_probs": None}, "which --use-tis needs"),
        ({"tokens": [12]}, "the prompt's, then the response's 1"),
        ({"tokens": [4, 25]}, "not among the model's 25"),
        ({"returns": []}, "must return one Sample, not a list"),
        ({"reward": float("nan")}, "must be finite"),
        ({"reward": {"score": 1}}, r"has \['score'\]. Name one with --reward-key"),
        ({"label": None}, r"by_index failed: TypeError.* in line \d+ of .*test_functions.py"),
        ({"status": Sample.Status.ABORTED, "label": None}, "dropped .'aborted'"),
    ],
)
def test_a_wrong_sample_is_not_trained_on(collect, changes, message):
    with pytest.raises(AdapterError, match=message):
        collect(custom_generate_function_path=f"{__name__}.changed", changes=changes, use_tis=True)


def test_an_engine_without_routed_experts_is_no_replay(collect):
    with pytest.raises(AdapterError, match="gave 0 routed experts"):
        collect(use_rollout_routing_replay=True, num_layers=2, moe_router_topk=2)


def test_a_reward_server_is_asked_for_all_samples_at_once(collect):
    application, statuses = web.Application(), [503]

    async def score(request):
        given = await request.json()
        await asyncio.sleep(2 if given["label"] else 0.3)
        return web.json_response(
            len(given["prompt"] + given["response"]), status=(statuses or [200]).pop()
        )

    application.router.add_post("/", score)
    with serving(application) as server:
        remote, start = {"rm_type": "remote_rm", "rm_url": server.url}, time.monotonic()
        assert collect(reward=None, n_samples_per_prompt=30, **remote)[2]["reward"] == 6
        assert time.monotonic() - start < 20
        figures = collect(reward=None, rm_timeout=1.5, **remote)[2]
        assert (figures["reward"], figures["reward_timeouts"]) == (3, 2)
