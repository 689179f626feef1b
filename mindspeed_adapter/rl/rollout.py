"""What a generate, reward or filter function imports. The names and meanings are slime's."""

import asyncio
import base64
import random
from argparse import Namespace
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import log_once
from mindspeed_adapter.rl.engine.client import request, room
from mindspeed_adapter.rl.sample import DynamicFilterOutput, Sample

__all__ = [
    "DynamicFilterOutput",
    "GenerateState",
    "Sample",
    "async_rm",
    "batched_async_rm",
    "generate",
    "post",
]

# No server is there. `post` knows the address, and adds an engine's own with its key.
ROUTER = {"sglang_router_ip": "127.0.0.1", "sglang_router_port": 0}
GENERATE = "http://{sglang_router_ip}:{sglang_router_port}/generate".format(**ROUTER)
# What shapes the distribution, and SGLang's defaults. The trainer follows the first three flags.
SHAPING = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
SHAPING |= dict.fromkeys(("frequency_penalty", "presence_penalty", "min_new_tokens"), 0)
CONSTRAINTS = ("logit_bias", "json_schema", "regex", "ebnf", "structural_tag")


@dataclass
class Context:
    """Of one sample's task."""

    args: Namespace
    tokenizer: Any
    rewards: Any
    engine: Any
    sampling_params: dict[str, Any]
    seeds: random.Random | None
    is_trained: bool
    routed: tuple[list[int], Any] = ([], None)  # The last request's tokens, and their experts.


CONTEXT: ContextVar[Context] = ContextVar("rollout")


class GenerateState:
    def __init__(self, args: Namespace) -> None:
        context = CONTEXT.get()
        self.args, self.tokenizer = args, context.tokenizer
        self.sampling_params, self.processor, self.aborted = context.sampling_params, None, False


async def generate(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    """One turn of the model, after the sample's tokens or else its prompt."""
    sample.tokens = sample.tokens or encode(CONTEXT.get().tokenizer, sample.prompt)
    if (most := sampling_params["max_new_tokens"]) is not None:
        sampling_params = sampling_params | {"max_new_tokens": most - sample.response_length}
    body = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
    reply = await post(GENERATE, body)
    scored = reply["meta_info"]["output_token_logprobs"]
    sample.append_response_tokens(
        tokens=[entry[1] for entry in scored],
        log_probs=[entry[0] for entry in scored],
        meta_info=reply["meta_info"],
        text=reply["text"],
    )
    return sample


async def post(url: str, payload: Any, max_retries: int = 10, headers: Any = None) -> Any:
    """To this sample's engine if `url` is the router's `/generate`, and otherwise to `url`."""
    if url != GENERATE:
        return await request("POST", url, None, max_retries, json=payload, headers=headers)
    context, body = CONTEXT.get(), dict(payload)
    if "text" in body:
        body["input_ids"] = encode(context.tokenizer, body.pop("text"))
    prompt = body["input_ids"] = list(body["input_ids"])
    params = body["sampling_params"] = dict(body.get("sampling_params") or {})
    left = room(context.engine.context_length, len(prompt))
    asked = params.get("max_new_tokens", 128)
    params["max_new_tokens"] = left if asked is None else min(asked, left)
    if left <= 0 or params["max_new_tokens"] < 0:  # With 0, a request scores its prompt.
        info = {"finish_reason": {"type": "length"}, "output_token_logprobs": []}
        return {"text": "", "output_ids": [], "meta_info": info}
    if context.seeds:
        params.setdefault("sampling_seed", context.seeds.getrandbits(31))
    is_trained = context.is_trained and asked != 0
    for name, usual in (SHAPING | dict.fromkeys(CONSTRAINTS)).items() if is_trained else ():
        if params.get(name, usual) != context.sampling_params.get(name, usual):
            log_once(
                f"a request has {name} {params.get(name, usual)}, which the trainer does not "
                "follow. Mask its tokens, or pass `sampling_params` on as they came."
            )
    if is_routed := is_trained and context.args.use_rollout_routing_replay:
        body["return_routed_experts"] = True
    reply = await context.engine.generate(body)
    if is_routed:
        tokens = prompt + reply["output_ids"]
        context.routed = tokens, _experts(context.args, reply["meta_info"], len(tokens) - 1)
    return reply


async def async_rm(args: Namespace, sample: Sample) -> Any:
    return await CONTEXT.get().rewards.score(sample)


async def batched_async_rm(args: Namespace, samples: list[Sample]) -> list:
    if args.custom_rm_path:
        return await CONTEXT.get().rewards.score_group(samples)
    return await asyncio.gather(*(async_rm(args, sample) for sample in samples))


def encode(tokenizer: Any, text: str) -> list[int]:
    """Text is taken as it stands: a template has written its own special tokens."""
    return tokenizer.encode(text, add_special_tokens=False)


def _experts(args: Namespace, info: dict[str, Any], rows: int) -> numpy.ndarray:
    """[rows, layers, top k]."""
    found = numpy.frombuffer(base64.b64decode(info.get("routed_experts") or ""), numpy.int32)
    shape = (args.num_layers, args.moe_router_topk)
    # Speculative decoding may have run past the last token.
    if found.size % (shape[0] * shape[1]) or found.size < rows * shape[0] * shape[1]:
        raise AdapterError(
            f"The engine gave {found.size} routed experts for {rows} tokens of {shape} each. "
            "Remove --use-rollout-routing-replay, which it does not support for this model."
        )
    return found.reshape(-1, *shape)[:rows].astype(numpy.int16)
