"""Stock SGLang's HTTP API, as far as RL needs it."""

import time
from dataclasses import dataclass
from typing import Any

import httpx

from mindspeed_adapter.errors import AdapterError

ATTEMPTS = 4
PAUSE = 0.25  # Seconds before the second attempt. It doubles.
CONNECT = 10
KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"  # Unlike a flag, it shows in no list of processes.


class EngineDown(AdapterError):
    """The engine gave no usable reply. A restart may fix that."""


@dataclass
class Reply:
    tokens: list[int]
    log_probabilities: list[float]
    text: str
    is_truncated: bool


class Client:
    """Safe to share among threads."""

    def __init__(self, url: str, timeout: float, key: str) -> None:
        self.url, self.timeout = url, timeout
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=httpx.Timeout(timeout, connect=CONNECT),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # A proxy for downloads must not carry the cluster's traffic.
        )

    def generate(self, prompt: list[int], version: int, queue: int = 1, **sampling: Any) -> Reply:
        """A response from the weights of `version`, and from no others.

        It may have to wait its turn among `queue` requests, each of which gets the time-out.
        """
        patience = httpx.Timeout(self.timeout * queue, connect=CONNECT)
        sampling |= {
            "top_k": -1,
            "skip_special_tokens": False,
            "no_stop_trim": True,
            "spaces_between_special_tokens": False,
        }
        request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        for _ in range(ATTEMPTS):
            found = self._call("POST", "/generate", json=request, timeout=patience).json()
            info = found["meta_info"]
            if (reason := info["finish_reason"]["type"]) == "abort":
                continue
            if info["weight_version"] != str(version):
                raise EngineDown(
                    f"The engine at {self.url} answered with the weights of version "
                    f"{info['weight_version']}, not {version}."
                )
            scored = info["output_token_logprobs"]
            tokens, scores = [entry[1] for entry in scored], [entry[0] for entry in scored]
            return Reply(tokens, scores, found["text"], reason == "length")
        raise EngineDown(f"The engine at {self.url} aborted a request {ATTEMPTS} times: {info}")

    def load(self, folder: str, version: int) -> None:
        """Pause, load, and go on. After a failure the engine stays paused, and serves nothing."""
        self._call("POST", "/pause_generation", json={"mode": "abort"})
        self._call("POST", "/flush_cache", params={"timeout": 60})
        request = {"model_path": folder, "weight_version": str(version)}
        self._call("POST", "/update_weights_from_disk", json=request)
        if (served := self._call("GET", "/model_info").json()["weight_version"]) != str(version):
            raise EngineDown(f"The engine at {self.url} loaded version {served}, not {version}.")
        self._call("POST", "/continue_generation", json={})

    def is_healthy(self) -> bool:
        try:
            return self.http.get("/health_generate", timeout=60).is_success
        except httpx.TransportError:
            return False

    def _call(self, method: str, route: str, **options: Any) -> httpx.Response:
        where = f"The engine at {self.url}"
        for attempt in range(ATTEMPTS):
            time.sleep(PAUSE * 2 ** (attempt - 1) if attempt else 0)
            try:
                response = self.http.request(method, route, **options)
            except httpx.ReadTimeout as error:
                raise EngineDown(
                    f"{where} did not answer {route} within --rollout-timeout {self.timeout:g}."
                ) from error
            except httpx.TransportError as error:
                cause = repr(error)
                continue
            if response.is_success:
                return response
            cause = f"{response.status_code} {response.text[:500]}"
            if response.is_client_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                kind = AdapterError if route == "/generate" else EngineDown
                raise kind(f"{where} refused {route}: {cause}")
        raise EngineDown(f"{where} failed {route} {ATTEMPTS} times, last with {cause}")
