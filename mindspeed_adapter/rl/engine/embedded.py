"""A small engine on transformers, behind those of SGLang's routes that the client uses."""

import argparse
import asyncio
import os
import random
import secrets
from pathlib import Path
from typing import Any

from aiohttp import web
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from mindspeed_adapter import platforms
from mindspeed_adapter.data.model_config import decode_config, reading_config
from mindspeed_adapter.hf.files import plain_config
from mindspeed_adapter.platforms.cpu_matmul import compute_half_products_in_fp32
from mindspeed_adapter.platforms.devices import default_device
from mindspeed_adapter.rl.engine.client import KEY_VARIABLE
from mindspeed_adapter.rl.engine.sampling import Request, generate

BATCH = 128
GATHERING = 0.02  # Seconds without a new request, after which a batch starts.


def load_model(folder: str) -> Any:
    entries = decode_config(Path(folder, "config.json").read_bytes())
    config = AutoConfig.for_model(**plain_config(entries))
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # transformers' default would leave the cap out.
    # Mapped weights would change under the engine while a receiver patches their file.
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype="auto", disable_mmap=True, output_loading_info=True
    )
    if found["missing_keys"]:
        raise ValueError(f"{folder} lacks {sorted(found['missing_keys'])[0]}")
    return model.to(default_device()).eval()


class Engine:
    def __init__(self, folder: str, version: str) -> None:
        self.folder, self.version, self.model = folder, version, load_model(folder)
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
            if not secrets.compare_digest(given, f"Bearer {key}".encode()):
                return web.json_response({"error": "Unauthorized"}, status=401)
            return await handler(request)

        application = web.Application(client_max_size=64 << 20, middlewares=[require_key])
        posted = (self.generate, self.pause_generation, self.continue_generation, self.flush_cache)
        for handler in (*posted, self.update_weights_from_disk):
            application.router.add_post(f"/{handler.__name__}", handler)
        for handler in (self.flush_cache, self.health_generate, self.model_info):
            application.router.add_get(f"/{handler.__name__}", handler)
        return application

    async def generate(self, http: web.Request) -> web.Response:
        try:
            request = self._request(await http.json())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return web.json_response({"error": {"message": repr(error)}}, status=400)
        await self.is_going.wait()
        self.waiting.append((request, done := asyncio.get_running_loop().create_future()))
        while not done.done():
            async with self.busy:  # Whoever holds it runs a batch for everyone.
                if not done.done():
                    await self._run_batch()
        scored = zip(request.log_probabilities, request.tokens, strict=True)
        info = {
            "output_token_logprobs": [[score, token, None] for score, token in scored],
            "finish_reason": {"type": request.finish},
            "prompt_tokens": len(request.prompt),
            "completion_tokens": len(request.tokens),
            "weight_version": done.result(),
        }
        text = self.tokenizer.decode(request.tokens, skip_special_tokens=False)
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

    async def update_weights_from_disk(self, http: web.Request) -> web.Response:
        given = await http.json()
        async with self.busy:
            try:
                self.model = await asyncio.to_thread(load_model, given["model_path"])
            except Exception as error:  # transformers, safetensors and the disk have their own.
                return web.json_response({"success": False, "message": repr(error)}, status=400)
            self.folder = given["model_path"]
            self.version = given.get("weight_version") or self.version
        return web.json_response({"success": True, "message": "Loaded.", "num_paused_requests": 0})

    async def health_generate(self, http: web.Request) -> web.Response:
        return web.Response()

    async def model_info(self, http: web.Request) -> web.Response:
        return web.json_response({"model_path": self.folder, "weight_version": self.version})

    def _request(self, given: dict[str, Any]) -> Request:
        get, config = given.get("sampling_params", {}).get, self.model.config
        ends = self.model.generation_config.eos_token_id
        request = Request(
            given["input_ids"],
            int(get("max_new_tokens", 128)),
            float(get("temperature", 1)),
            float(get("top_p", 1)),
            int(get("top_k", -1)),
            {*(get("stop_token_ids") or ()), self.tokenizer.eos_token_id},
            random.Random(get("sampling_seed")),
        )
        request.stops.update(ends if isinstance(ends, list) else [ends])
        prompt, room = request.prompt, config.max_position_embeddings - len(request.prompt)
        if not prompt or any(type(x) is not int or not 0 <= x < config.vocab_size for x in prompt):
            raise ValueError(f"input_ids must be ids below {config.vocab_size}")
        if not 0 < request.max_new_tokens <= room:
            raise ValueError(f"max_new_tokens must be from 1 to the {room} that the context leaves")
        if not (request.temperature >= 0 and 0 < request.top_p <= 1):
            raise ValueError("temperature must be at least 0, and top_p above 0 and at most 1")
        return request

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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--weight-version", default="default")
    args = parser.parse_args(argv)
    if not (key := os.environ.get(KEY_VARIABLE)):
        parser.error(f"set {KEY_VARIABLE} to the key that every request must bear")
    logging.disable_progress_bar()
    if platforms.current().name == "cpu":
        compute_half_products_in_fp32()
    application = Engine(args.model_path, args.weight_version).application(key)
    web.run_app(
        application, host=args.host, port=args.port, print=None, access_log=None, backlog=1024
    )


if __name__ == "__main__":
    main()
