"""Stock SGLang's HTTP API, as far as RL needs it."""

import asyncio
import json
from typing import Any

import aiohttp

from mindspeed_adapter.errors import AdapterError

ATTEMPTS = 4
PAUSE = 0.25  # Seconds before the second attempt. It doubles.
CONNECT = 10
KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"  # Unlike a flag, it shows in no list of processes.
# SGLang's longest prompt is this much below its context, or its key-value pool if that is less.
MARGIN = 6


class NoReply(AdapterError):
    """A server gave no usable reply. An engine's restart may fix that."""


class Refused(AdapterError):
    """A server says that the request is at fault."""


async def request(
    method: str, url: str, timeout: float | None, attempts: int = ATTEMPTS, **options: Any
) -> Any:
    """The reply's JSON, or else its text. It ignores proxies, which are there for downloads."""
    limits = aiohttp.ClientTimeout(timeout, sock_connect=CONNECT)
    for attempt in range(attempts):
        await asyncio.sleep(min(PAUSE * 2 ** (attempt - 1), 30) if attempt else 0)
        try:
            async with aiohttp.request(method, url, timeout=limits, **options) as response:
                text = await response.text(errors="replace")
        except aiohttp.ClientError as error:
            cause = f"{type(error).__name__}: {error}"  # Its repr would show the key.
            continue
        except TimeoutError as error:
            raise NoReply(f"{url} did not answer within {timeout:g} seconds.") from error
        if response.ok:
            try:
                return json.loads(text)
            except ValueError:
                return text
        cause = f"{response.status} {text[:500]}"
        if response.status < 500 and response.status != 429:
            raise Refused(f"{url} refused the request: {cause}")
    raise NoReply(f"{url} failed {attempts} times, last with {cause}.")


class Client:
    def __init__(self, url: str, timeout: float, key: str) -> None:
        self.url, self.timeout, self.headers = url, timeout, {"Authorization": f"Bearer {key}"}

    async def generate(self, body: dict[str, Any], version: int) -> dict[str, Any]:
        """A reply from the weights of `version`, and from no others. It may queue for any time."""
        url = f"{self.url}/generate"
        for _ in range(ATTEMPTS):
            reply = await request("POST", url, None, json=body, headers=self.headers)
            info = reply["meta_info"]
            if info["finish_reason"]["type"] == "abort":
                continue
            if (served := info["weight_version"]) != str(version):
                raise NoReply(
                    f"{url} answered with the weights of version {served}, not {version}."
                )
            return reply
        raise NoReply(f"{url} aborted a request {ATTEMPTS} times: {info['finish_reason']}.")

    async def pause(self, release: bool = False) -> None:
        """End all requests, and with `release` give up the device's memory. `load` undoes it."""
        await self._call("POST", "/pause_generation", json={"mode": "abort"})
        await self._call("POST", "/flush_cache", params={"timeout": 60})
        if release:
            await self._call("POST", "/release_memory_occupation", json={})

    async def load(self, folder: str, version: int, is_released: bool = False) -> None:
        """For a paused engine. After a failure it stays paused, and serves nothing."""
        if is_released:  # The memory comes back without its contents.
            await self._call("POST", "/resume_memory_occupation", json={})
        body = {"model_path": folder, "weight_version": str(version)}
        await self._call("POST", "/update_weights_from_disk", json=body)
        if (served := (await self._call("GET", "/model_info"))["weight_version"]) != str(version):
            raise NoReply(f"{self.url} loaded version {served}, not {version}.")
        await self._call("POST", "/continue_generation", json={})

    async def context_length(self) -> int:
        return (await self._call("GET", "/server_info"))["max_req_input_len"] + MARGIN

    async def is_healthy(self) -> bool:
        try:
            await request("GET", f"{self.url}/health_generate", 60, attempts=1)
        except (NoReply, Refused):
            return False
        return True

    async def _call(self, method: str, route: str, **options: Any) -> Any:
        url = self.url + route
        try:
            return await request(method, url, self.timeout, headers=self.headers, **options)
        except Refused as error:  # These requests are right, so the engine is not.
            raise NoReply(str(error)) from error


def room(context_length: int, prompt_length: int) -> int:
    """The most new tokens that every release of SGLang allows."""
    return context_length - 1 - prompt_length if prompt_length <= context_length - MARGIN else 0
