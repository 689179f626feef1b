"""Flags that no logged figure shows reach the requests, the placement and the sync."""

import random
from argparse import Namespace

import pytest
import ray

from examples.tiny_glm import write_task
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl import engines, job, loop
from tests.rl.jobs import show, shown, train_rl
from tests.support.rl import rl_flags


def encoding(rank):
    return rank.encoder._encoding


def limits(host):
    return host.receiver._chunk_bytes, host.receiver._workers


def show_what_arrives():
    generate, placement, run = engines.Engine.generate, job.Placement, loop.Loop.run

    def show_requests(engine, body):
        show("request", body["sampling_params"])
        return generate(engine, body)

    def show_bundles(bundles, resource):
        show("bundles", bundles)
        return placement([(size, None) for size, _ in bundles], resource)  # The node has no label.

    def show_sync(self, *prompts):
        show("encodings", ray.get([rank.__ray_call__.remote(encoding) for rank in self.job.ranks]))
        show("limits", ray.get([host.__ray_call__.remote(limits) for host in self.job.receivers]))
        run(self, *prompts)

    engines.Engine.generate, job.Placement, loop.Loop.run = show_requests, show_bundles, show_sync


@pytest.mark.slow
def test_sampling_placement_and_sync_flags_arrive(model, tmp_path):
    flags = rl_flags(
        model,
        1,
        "--num-rollout 1 --rollout-top-p 0.9 --rollout-stop-token-ids 3 25 --rollout-seed 7",
        ["--eval-prompt-data", "few", write_task(tmp_path / "few.jsonl", 50)],
        "--eval-top-p 0.5 --eval-max-response-len 4 --n-samples-per-eval-prompt 3",
        "--rollout-top-k 9 --eval-top-k 4 --eval-temperature 0 --rollout-stop never",
        "--rollout-skip-special-tokens --data-pad-size-multiplier 4",
        "--actor-num-nodes 2 --actor-node-label site=near --rollout-node-label site=far",
        "--update-weight-mode delta --update-weight-encoding deltas",
        "--sglang-update-weight-delta-chunk-bytes 2048 --sglang-update-weight-delta-read-workers 3",
    )
    log = train_rl(flags, show_what_arrives)
    assert shown(log, "bundles") == [[[1, "site=near"], [1, "site=near"], [1, "site=far"]]]
    assert shown(log, "encodings") == [["deltas", "deltas"]]
    assert shown(log, "limits") == [[[2048, 3]]]

    requests = shown(log, "request")
    assert requests[:6] == requests[14:]  # Evaluations differ only by the weights.
    assert len({request["sampling_seed"] for request in requests}) == 14
    assert requests[6]["sampling_seed"] == random.Random("7 None 0").getrandbits(31)
    for at, request in enumerate(requests[:14]):
        found = [request[name] for name in ("top_p", "top_k", "temperature", "max_new_tokens")]
        assert found == ([0.5, 4, 0, 4] if at < 6 else [0.9, 9, 1, 6])
        assert request["stop_token_ids"] == [3]  # 25 is past the vocabulary.
        assert request["stop"] == ["never"] and request["skip_special_tokens"]


def test_a_finished_run_is_no_start_for_another(capsys):
    def run(save):
        args = Namespace(load="done", save=save, num_rollout=2, save_hf=None)
        loop.Loop(args, Namespace(rollouts=2), None, None).run([], {})

    run("./done")
    assert "has done 2 rollouts already" in capsys.readouterr().out
    with pytest.raises(AdapterError, match="nothing would be trained for --save new"):
        run("new")
