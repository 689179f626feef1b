"""A small engine on transformers, behind those of SGLang's routes that the client uses."""

import argparse
import asyncio
import base64
import gc
import random
import secrets
from pathlib import Path
from typing import Any

import torch
from aiohttp import web
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from mindspeed_adapter import platforms
from mindspeed_adapter.data.model_config import decode_config, reading_config
from mindspeed_adapter.hf.files import plain_config
from mindspeed_adapter.platforms.cpu_matmul import compute_half_products_in_fp32
from mindspeed_adapter.platforms.devices import default_device
from mindspeed_adapter.rl.engine.client import MARGIN
from mindspeed_adapter.rl.engine.sampling import Request, generate

BATCH = 128
GATHERING = 0.02  # Seconds without a new request, after which a batch starts.

# SGLang's, with its defaults.
PARAMETERS: dict[str, Any] = {
    "max_new_tokens": 128,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "stop": None,
    "stop_token_ids": None,
    "sampling_seed": None,
    "ignore_eos": False,
    "skip_special_tokens": True,
    "no_stop_trim": False,
    "spaces_between_special_tokens": True,
}


def load_model(folder: str, dtype: str = "auto") -> Any:
    entries = decode_config(Path(folder, "config.json").read_bytes())
    config = AutoConfig.for_model(**plain_config(entries))
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # transformers' default would leave the cap out.
    # Mapped weights would change under the engine while a receiver patches their file.
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, disable_mmap=True, output_loading_info=True
    )
    if found["missing_keys"]:
        raise ValueError(f"{folder} lacks {sorted(found['missing_keys'])[0]}")
    return model.to(default_device()).eval()


class Engine:
    def __init__(self, folder: str, version: str, dtype: str = "auto") -> None:
        self.folder, self.version, self.dtype = folder, version, dtype
        self.model = load_model(folder, dtype)
        self.config, self.ends = self.model.config, self.model.generation_config.eos_token_id
        with reading_config(plain_config):
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.waiting: list[tuple[Request, asyncio.Future]] = []
        self.running: list[tuple[Request, asyncio.Future]] = []
        self.is_going, self.busy = asyncio.Event(), asyncio.Lock()
        self.is_going.set()

    def application(self, key: str) -> web.Application:
        @web.middleware
        async def require_key(request: web.Request, handler: Any) -> web.StreamResponse:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            is_open = request.path == "/health_generate"
            if not (is_open or secrets.compare_digest(given, f"Bearer {key}".encode())):
                return web.json_response({"error": "Unauthorized"}, status=401)
            return await handler(request)

        application = web.Application(client_max_size=64 << 20, middlewares=[require_key])
        posted = (self.generate, self.pause_generation, self.continue_generation, self.flush_cache)
        memory = (self.release_memory_occupation, self.resume_memory_occupation)
        for handler in (*posted, *memory, self.update_weights_from_disk):
            application.router.add_post(f"/{handler.__name__}", handler)
        for handler in (self.flush_cache, self.health_generate, self.model_info, self.server_info):
            application.router.add_get(f"/{handler.__name__}", handler)
        return application

    async def generate(self, http: web.Request) -> web.Response:
        try:
            given = await http.json()
            params = PARAMETERS | (given.get("sampling_params") or {})
            request = self._request(given["input_ids"], params)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return web.json_response({"error": {"message": repr(error)}}, status=400)
        request.experts = [] if given.get("return_routed_experts") else None
        await self.is_going.wait()
        self.waiting.append((request, done := asyncio.get_running_loop().create_future()))
        while not done.done():
            async with self.busy:  # Whoever holds it runs a batch for everyone.
                if not done.done():
                    await self._run_batch()
        info: dict[str, Any] = {
            "finish_reason": {"type": request.finish},
            "prompt_tokens": len(request.prompt),
            "completion_tokens": len(request.tokens),
            "weight_version": done.result(),
        }
        if given.get("return_logprob"):
            scored = zip(request.log_probabilities, request.tokens, strict=True)
            info["output_token_logprobs"] = [[score, token, None] for score, token in scored]
        if request.experts:
            info["routed_experts"] = base64.b64encode(torch.cat(request.experts).numpy()).decode()
        text = self._text(request, params)
        return web.json_response({"text": text, "output_ids": request.tokens, "meta_info": info})

    async def pause_generation(self, http: web.Request) -> web.Response:
        if (await http.json()).get("mode", "abort") != "abort":
            return web.json_response({"error": {"message": "The only mode is abort."}}, status=400)
        self.is_going.clear()
        for request, _ in (*self.waiting, *self.running):
            request.finish = request.finish or "abort"
        async with self.busy:
            return web.json_response({"status": "ok", "message": "Paused."})

    async def continue_generation(self, http: web.Request) -> web.Response:
        self.is_going.set()
        return web.json_response({"status": "ok", "message": "Continued."})

    async def flush_cache(self, http: web.Request) -> web.Response:
        """No cache outlives its batch."""
        return (
            web.Response(text="Busy.", status=400) if self.running else web.Response(text="Empty.")
        )

    async def release_memory_occupation(self, http: web.Request) -> web.Response:
        if self.running or self.waiting:
            return web.json_response({"error": {"message": "Requests are running."}}, status=400)
        self.model = None
        gc.collect()
        platforms.current().runtime.empty_cache()
        return web.json_response(None)

    async def resume_memory_occupation(self, http: web.Request) -> web.Response:
        """As in SGLang, only a load brings the weights back."""
        return web.json_response(None)

    async def update_weights_from_disk(self, http: web.Request) -> web.Response:
        given = await http.json()
        async with self.busy:
            try:
                self.model = await asyncio.to_thread(load_model, given["model_path"], self.dtype)
            except Exception as error:  # transformers, safetensors and the disk have their own.
                return web.json_response({"success": False, "message": repr(error)}, status=400)
            self.folder = given["model_path"]
            self.version = given.get("weight_version") or self.version
        return web.json_response({"success": True, "message": "Loaded.", "num_paused_requests": 0})

    async def health_generate(self, http: web.Request) -> web.Response:
        return web.Response()

    async def model_info(self, http: web.Request) -> web.Response:
        return web.json_response({"model_path": self.folder, "weight_version": self.version})

    async def server_info(self, http: web.Request) -> web.Response:
        size = self.config.max_position_embeddings
        return web.json_response({"max_req_len": size, "max_req_input_len": size - MARGIN})

    def _request(self, prompt: list[int], params: dict[str, Any]) -> Request:
        size, vocabulary = self.config.max_position_embeddings, self.config.vocab_size
        room, most = size - len(prompt), params["max_new_tokens"]
        stops = set(params["stop_token_ids"] or ())
        if not params["ignore_eos"]:
            ends = self.ends if isinstance(self.ends, list) else [self.ends]
            stops |= {self.tokenizer.eos_token_id, *ends}
        shaping = (float(params["temperature"]), float(params["top_p"]), int(params["top_k"]))
        draws = random.Random(params["sampling_seed"])
        request = Request(prompt, room if most is None else int(most), *shaping, stops, draws)
        if texts := _stop_texts(params):
            tail = max(len(text.encode()) for text in texts) + 1  # A token has a byte at least.
            decode = self.tokenizer.decode
            request.has_ended = lambda tokens: any(map(decode(tokens[-tail:]).__contains__, texts))
        if unknown := params.keys() - PARAMETERS.keys():
            raise ValueError(f"the embedded engine has no sampling parameter {min(unknown)}")
        if not prompt or any(type(x) is not int or not 0 <= x < vocabulary for x in prompt):
            raise ValueError(f"input_ids must be ids below {vocabulary}")
        if room < MARGIN or not 0 <= request.max_new_tokens <= room:
            raise ValueError(f"the prompt and max_new_tokens must fit the context of {size}")
        if not (request.temperature >= 0 and 0 < request.top_p <= 1):
            raise ValueError("temperature must be at least 0, and top_p above 0 and at most 1")
        if request.top_k < 1 and request.top_k != -1:
            raise ValueError("top_k must be -1, or at least 1")
        request.finish = None if request.max_new_tokens else "length"
        return request

    def _text(self, request: Request, params: dict[str, Any]) -> str:
        tokens, keeps = request.tokens, params["no_stop_trim"]
        if tokens and tokens[-1] in request.stops and not keeps:
            tokens = tokens[:-1]
        text = self.tokenizer.decode(tokens, skip_special_tokens=params["skip_special_tokens"])
        ends = [text.index(x) + len(x) * keeps for x in _stop_texts(params) if x in text]
        return text[: min(ends, default=None)]

    async def _run_batch(self) -> None:
        count = 0
        while count < (count := len(self.waiting)) < BATCH:
            await asyncio.sleep(GATHERING)
        self.running, self.waiting = self.waiting[:BATCH], self.waiting[BATCH:]
        try:
            if live := [request for request, _ in self.running if not request.finish]:
                await asyncio.to_thread(generate, self.model, live)
        finally:
            for request, done in self.running:
                request.finish = request.finish or "abort"
                done.set_result(self.version)
            self.running = []


def _stop_texts(params: dict[str, Any]) -> list[str]:
    return [params["stop"]] if isinstance(params["stop"], str) else list(params["stop"] or ())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--weight-version", default="default")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--api-key", required=True)
    args = parser.parse_args(argv)
    logging.disable_progress_bar()
    if platforms.current().name == "cpu":
        compute_half_products_in_fp32()
    application = Engine(args.model_path, args.weight_version, args.dtype).application(args.api_key)
    web.run_app(
        application, host=args.host, port=args.port, print=None, access_log=None, backlog=1024
    )


if __name__ == "__main__":
    main()
