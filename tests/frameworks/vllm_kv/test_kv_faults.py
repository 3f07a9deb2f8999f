"""Each server is frozen, killed and restarted while requests go through both."""

import contextlib
import http.client
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.error import URLError

import pytest
from disaggregation import (
    DEVELOPMENT,
    assert_all_blocks_free,
    check_hand_over,
    connector,
    failed_reads,
    loaded_tokens,
    prefill,
    uncached,
)
from random_models import greedy_tokens, make_prompt, save_model
from vllm_servers import Server, unused_port
from waiting import eventually

import tensorferry as ferry

pytestmark = pytest.mark.full

PROMPTS = [make_prompt(seed, 100 + 37 * seed) for seed in range(8)]


class Load:
    """Clients for which every answer must be right, and which only a dead server may refuse."""

    def __init__(self, model, source, target):
        self._expected = [greedy_tokens(model, prompt) for prompt in PROMPTS]
        self._source, self._target = source, target
        self._stop = threading.Event()
        self.answers = []

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor() as threads:
            clients = [threads.submit(self._run, first) for first in range(3)]
            try:
                yield
            finally:
                self._stop.set()
            for client in clients:
                client.result()

    def _run(self, first):
        for number in itertools.islice(itertools.cycle(range(len(PROMPTS))), first, 100_000):
            if self._stop.wait(0.05):
                return
            with contextlib.suppress(ConnectionError, http.client.HTTPException, URLError):
                params = prefill(self._source, PROMPTS[number], **uncached())
                got = self._target.tokens(PROMPTS[number], kv_transfer_params=params, **uncached())
                assert got == self._expected[number]
                self.answers.append(number)

    def await_hand_overs(self):
        """Until 20 requests in a row have had their caches from prefill."""

        def all_loaded():
            failed, loaded = failed_reads(self._target), loaded_tokens(self._target)
            count = len(self.answers)
            eventually(lambda: len(self.answers) >= count + 20)
            return failed_reads(self._target) == failed and loaded_tokens(self._target) > loaded

        eventually(all_loaded)


@pytest.fixture(params=["embedded", "stand-alone"])
def cluster(request, tmp_path):
    model = save_model(folder := tmp_path / "model")
    embeds, master = request.param == "embedded", f"127.0.0.1:{unused_port()}"
    env = DEVELOPMENT | {"TENSORFERRY_MASTER": master, "TENSORFERRY_TOKEN": "for both servers"}
    if embeds:
        env["TENSORFERRY_TRANSPORT"] = "tcp"
    producer = connector("kv_producer", embed_master=embeds, kv_lease_duration=15)
    consumer = connector("kv_consumer", "recompute")
    with (
        contextlib.nullcontext() if embeds else ferry.Master(master, token="for both servers"),
        Server(folder, tmp_path / "prefill.log", producer, env=env) as source,
        Server(folder, tmp_path / "decode.log", consumer, "-tp=2", env=env) as target,
    ):
        yield model, source.wait_ready(), target.wait_ready()


def test_each_side_is_frozen_killed_and_restarted(cluster):
    model, source, target = cluster
    prompt = make_prompt(100)
    expected = greedy_tokens(model, prompt)
    load = Load(model, source, target)

    def recomputes(params):
        failed = failed_reads(target)
        assert (
            target.tokens(prompt, kv_transfer_params=params, timeout=60, **uncached()) == expected
        )
        eventually(lambda: failed_reads(target) > failed)

    with load.running():
        load.await_hand_overs()

        params = prefill(source, prompt)
        with source.frozen():
            recomputes(params)
        load.await_hand_overs()

        before, after = prefill(source, prompt), prefill(source, prompt)
        source.kill()
        recomputes(before)
        source.start()
        source.wait_ready()
        recomputes(after)
        load.await_hand_overs()

        with target.frozen():  # Leases end whether or not decode had claimed them.
            assert_all_blocks_free(source)
        load.await_hand_overs()

        target.kill()
        target.start()
        target.wait_ready()
        load.await_hand_overs()
    check_hand_over(source, target, 101)
    assert_all_blocks_free(source, target)
    assert source.metric("vllm:tensorferry_abandoned_leases_total") > 0
