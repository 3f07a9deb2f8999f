"""Calls and pauses a vLLM server, by way of one of vLLM's weight sync clients."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import requests
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    LLMWeightSyncClient,
    RayVLLMWeightSyncClient,
)

from ..._errors import FailedPrecondition, Unavailable
from .weight_protocol import Action, Request, UpdateInfo

# As in vLLM's own pause. A KV connector may keep blocks of the old weights elsewhere.
_RESET_ALL = {"reset_running_requests": True, "reset_connector": True}


class Server:
    """With a client of any other kind, its user pauses the server and clears its prefix cache."""

    url: str | None = None

    def __init__(self, client: Any) -> None:
        self.client = client

    def is_paused(self) -> bool:
        return True

    def pause(self, mode: str) -> None:
        """It also clears the prefix cache."""

    def resume(self) -> None:
        pass

    def tell(self, request: Request, action: Action) -> None:
        token = request.token if action == "prefetch" else None
        self.client.init_weight_transfer_engine(
            asdict(replace(request, action=action, url=self.url, token=token))
        )

    def write(self, request: Request) -> None:
        try:
            self.client.start_weight_update()
        except Exception:  # vLLM refuses while a lost trainer's update is open.
            with contextlib.suppress(Exception):
                self.client.finish_weight_update()
            self.client.start_weight_update()
        self.client.update_weights(asdict(UpdateInfo(request.session, request.version)))

    def finish(self, request: Request) -> None:
        self.client.finish_weight_update(request.label)
        self._end(request)

    def recover(self, request: Request) -> None:
        """Ends an update from any point. The server goes on if all its ranks have one version."""
        self.tell(request, "abandon")
        is_old = self._passes(request, "check_old")
        is_new = not is_old and self._passes(request, "check_new")
        if not (is_old or is_new):  # Data-parallel ranks may each be whole, and still differ.
            self.tell(request, "invalidate")
        # After a failed update, vLLM reports that it is not ready until it has finished one.
        with contextlib.suppress(Exception):  # One may still be open.
            self.client.start_weight_update()
        with contextlib.suppress(Exception):  # An incomplete rank refuses.
            self.client.finish_weight_update(request.label if is_new else None)
        if is_old or is_new:
            self._end(request)
        else:
            self.pause("abort")  # Requests then fail, rather than wait.
            self.tell(request, "end")

    def _passes(self, request: Request, check: Action) -> bool:
        try:
            self.tell(request, check)
        except Exception:
            return False
        return True

    def _end(self, request: Request) -> None:
        if request.paused:
            self.resume()
        self.tell(replace(request, paused=False), "end")


class _HttpServer(Server):
    def __init__(self, client: Any) -> None:
        super().__init__(client)
        self.url = client.base_url

    def is_paused(self) -> bool:
        return bool(self._call("GET", "is_paused")["is_paused"])

    def pause(self, mode: str) -> None:
        self._call("POST", f"pause?mode={mode}")

    def resume(self) -> None:
        self._call("POST", "resume")

    def _call(self, method: str, path: str) -> Any:
        answer = requests.request(method, f"{self.url}/{path}", timeout=self.client.timeout)
        answer.raise_for_status()
        return answer.json()


class _RayServer(Server):
    """Actors of `AsyncLLM` pause. Those of `LLM` run one call at a time, and cannot."""

    def is_paused(self) -> bool:
        paused = self._call("is_paused")
        return bool(paused) and all(paused)

    def pause(self, mode: str) -> None:
        self._call("pause_generation", mode=mode)

    def resume(self) -> None:
        self._call("reset_prefix_cache", unless="pause_generation", **_RESET_ALL)
        self._call("reset_encoder_cache", unless="pause_generation")
        self._call("resume_generation")

    def _call(self, method: str, unless: str = "", **options: Any) -> list[Any]:
        import ray

        actors = [
            each
            for each in self.client.handles
            if hasattr(each, method) and not hasattr(each, unless)
        ]
        return ray.get([getattr(each, method).remote(**options) for each in actors])


class _LocalServer(Server):
    """An `LLM` generates nothing between its caller's calls."""

    def is_paused(self) -> bool:
        return False

    def resume(self) -> None:
        self.client.llm.reset_prefix_cache(**_RESET_ALL)
        self.client.llm.reset_encoder_cache()


def control_of(client: Any) -> Server:
    if isinstance(client, HTTPVLLMWeightSyncClient):
        return _HttpServer(client)
    if isinstance(client, RayVLLMWeightSyncClient):
        return _RayServer(client)
    if isinstance(client, LLMWeightSyncClient):
        return _LocalServer(client)
    return Server(client)


@contextlib.contextmanager
def explaining_http_errors() -> Iterator[None]:
    """vLLM's HTTP client leaves out the server's reason."""
    try:
        yield
    except requests.HTTPError as error:
        answer = error.response
        assert answer is not None
        reason = answer.text
        with contextlib.suppress(ValueError, KeyError, TypeError):
            reason = answer.json()["error"]["message"]
        if answer.status_code == 404:
            reason = "not found; start vLLM with VLLM_SERVER_DEV_MODE=1"
        raise FailedPrecondition(f"{answer.url}: {reason}") from None
    except requests.RequestException as error:
        raise Unavailable(f"a vLLM server does not answer: {error}") from None
