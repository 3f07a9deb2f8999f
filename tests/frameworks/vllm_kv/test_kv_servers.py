"""Prefill and decode in two real servers, at tensor-parallel sizes 1 and 2."""

import contextlib
import copy
import json
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from disaggregation import (
    DEVELOPMENT,
    alone,
    assert_all_blocks_free,
    check_hand_over,
    connector,
    failed_reads,
    handed_over,
    leases,
    loaded_tokens,
    posing_as,
    prefill,
    uncached,
)
from random_models import greedy_tokens, make_prompt, save_model
from vllm import SamplingParams
from vllm.v1.request import Request
from vllm_servers import Refused, Server, unused_port
from waiting import eventually

from tensorferry.integrations.vllm.kv_scheduler import _digest

BLOCK_BYTES = 2 * 4 * 32 * 2 * 32 * 4  # Layers, heads, tokens, keys and values, width, float32.


@dataclass
class Servers:
    model: object
    master: str
    one: Server
    """It embeds the master, and fails a request whose load fails."""
    two: Server
    """It has two ranks, and recomputes such a request."""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv")
    model = save_model(folder / "model")
    master = f"127.0.0.1:{unused_port()}"
    # No lease may expire in a test, so that a block that is not released shows as a leak.
    settings = {"master": master, "kv_lease_duration": 3600}
    first = connector("kv_both", embed_master=True, **settings)
    second = connector("kv_both", "recompute", **settings)
    small = "--num-gpu-blocks-override=48"
    env = DEVELOPMENT
    with (
        Server(folder / "model", folder / "one.log", first, small, env=env) as one,
        Server(f"{folder}/./model/", folder / "two.log", second, small, "-tp=2", env=env) as two,
    ):
        yield Servers(model, master, one.wait_ready(), two.wait_ready())


@pytest.fixture
def servers(started):
    yield started
    assert_all_blocks_free(started.one, started.two)
    assert leases(started.master) == []


@pytest.fixture(params=["1 to 2", "2 to 1"])
def pair(request, servers):
    return (servers.one, servers.two)[:: 1 if request.param == "1 to 2" else -1]


def test_tokens_equal_a_lone_servers(servers, pair):
    assert alone(pair[0], make_prompt(0)) == greedy_tokens(servers.model, make_prompt(0))
    for length in 1, 31, 32, 33, 400:
        check_hand_over(*pair, length, length)


def test_tokens_depend_on_every_block(pair):
    source, target = pair
    prompt = make_prompt(1, 128)
    right = alone(source, prompt, 16)
    for block in range(4):
        other = prompt[: 32 * block] + make_prompt(2, 32) + prompt[32 * (block + 1) :]
        wrong = posing_as(source, other, target, prompt)
        assert target.tokens(prompt, 16, kv_transfer_params=wrong, **uncached()) != right


def test_a_prefix_hit_reads_only_the_rest(pair):
    source, target = pair
    turn = make_prompt(3, 100)
    for prompt, blocks in (turn, 4), (turn, 1), (turn + make_prompt(4, 100), 4):
        expected = target.metric("vllm:tensorferry_read_bytes_total") + blocks * BLOCK_BYTES
        assert handed_over(source, target, prompt) == alone(source, prompt)
        eventually(lambda n=expected: target.metric("vllm:tensorferry_read_bytes_total") == n)
    assert target.metric("vllm:tensorferry_read_seconds_count") >= 3


def test_preemption(servers):
    source, target = servers.one, servers.two
    prompts = [make_prompt(seed, 150) for seed in range(8)]  # 40 of the 47 blocks.
    with ThreadPoolExecutor(8) as threads:
        expected = [alone(source, prompt, 100) for prompt in prompts]
        params = [prefill(source, prompt) for prompt in prompts]
        with paused(target):
            answers = [
                threads.submit(target.tokens, prompt, 100, kv_transfer_params=each)
                for prompt, each in zip(prompts, params, strict=True)
            ]
            eventually(lambda: [each.claimed for each in leases(servers.master)] == [True] * 8)
        assert [answer.result() for answer in answers] == expected
    eventually(lambda: target.metric("vllm:num_preemptions_total"))


@contextlib.contextmanager
def paused(server):
    server.call("/pause?mode=keep&clear_cache=false", {})
    try:
        yield
    finally:
        server.call("/resume", {})


def test_a_request_that_is_aborted_while_it_waits_releases_its_blocks(servers, pair):
    source, target = pair
    prompt = make_prompt(5)
    body = {"model": "m", "prompt": prompt, "stream": True}
    body["kv_transfer_params"] = prefill(source, prompt)
    request = urllib.request.Request(
        f"{target.url}/v1/completions",
        json.dumps(body).encode(),
        {"content-type": "application/json"},
    )
    with paused(target):
        with urllib.request.urlopen(request, timeout=300):
            eventually(lambda: any(lease.claimed for lease in leases(servers.master)))
        eventually(lambda: not leases(servers.master))


def test_a_request_that_decode_rejects_releases_its_blocks(servers, pair):
    source, target = pair
    params = prefill(source, make_prompt(6))
    eventually(lambda: leases(servers.master))
    with pytest.raises(Refused, match="400"):
        target.tokens(make_prompt(6), 10_000, kv_transfer_params=params)


def test_several_samples_and_several_prompts(servers, pair):
    source, target = pair
    first, second = make_prompt(7), make_prompt(8)
    best, next_best = servers.model(torch.tensor([first])).logits[0, -1].topk(2).values
    assert best - next_best > 0.2  # So even a sample takes the best token.
    failed, params = failed_reads(target), prefill(source, first)
    answer = target.complete(first, 1, n=3, temperature=0.01, kv_transfer_params=params)
    assert [each["token_ids"] for each in answer["choices"]] == [alone(source, first, 1)] * 3

    loaded, params = loaded_tokens(target), prefill(source, second)
    answer = target.complete([first, second], kv_transfer_params=params, **uncached())
    assert [each["token_ids"] for each in answer["choices"]] == [
        alone(source, prompt) for prompt in (first, second)
    ]
    eventually(lambda: loaded_tokens(target) == loaded + len(second))
    assert failed_reads(target) == failed


def test_prompts_of_embeddings_are_told_apart():
    """Without a server, since vLLM takes such prompts only on a GPU."""

    def digest(embeddings):
        request = Request("r", None, SamplingParams(), None, prompt_embeds=embeddings.bfloat16())
        return _digest(request, 3)

    first = torch.arange(8.0).view(4, 2)
    assert digest(first) == digest(first[:3]) != digest(first + 1)


def test_a_router_may_turn_numbers_into_floats(servers):
    prompt = make_prompt(16)
    params = json.loads(json.dumps(prefill(servers.two, prompt)), parse_int=float)
    assert servers.one.tokens(prompt, kv_transfer_params=params) == alone(servers.two, prompt)


def test_a_ticket_that_has_been_used_reads_no_freed_block(servers):
    one, two = servers.one, servers.two
    prompt = make_prompt(9)
    params = prefill(two, prompt)
    two.tokens(prompt, kv_transfer_params=params, **uncached())
    eventually(lambda: not leases(servers.master))
    with pytest.raises(Refused):
        one.tokens(prompt, kv_transfer_params=params)
    assert "the lease has been released" in one.log.read_text()


def change(path, value):
    def apply(params):
        *parents, last = ["tensorferry", *path]
        for key in parents:
            params = params[key]
        params[last] = value

    return apply


NOT_RELEASED = {
    "are not from a TensorferryConnector": change([], None),
    "another release of Tensorferry": change(["protocol"], 0),
    "are malformed": change(["blocks", 0, "ids"], "1"),
    "name no worker": change(["loan", "owners"], [[]]),
    "kv_producer/replica:1/task:0": change(["loan", "owners"], [["kv_producer/1/0"]]),
    "is not a lease's ticket": change(["loan", "ticket"], "\n"),
}
BAD_PARAMETERS = NOT_RELEASED | {
    "block 0 is not in the lease": change(["blocks", 0, "ids", 0], 0),
    "has not kept all the blocks": change(["blocks", 0, "start"], 1),
    "the blocks of 0 cache groups": change(["blocks"], []),
    "cache layout is 'LBNHC' there": change(["cache_format", "cache layout"], "LBNHC"),
}


@pytest.mark.parametrize("words", BAD_PARAMETERS)
def test_bad_parameters_fail_only_their_request(servers, words):
    one, two = servers.one, servers.two
    prompt = make_prompt(10)
    good = prefill(one, prompt)
    bad = copy.deepcopy(good)
    BAD_PARAMETERS[words](bad)
    failed = failed_reads(two)
    assert two.tokens(prompt, kv_transfer_params=bad, **uncached()) == alone(one, prompt)
    assert words in two.log.read_text()
    eventually(lambda: failed_reads(two) == failed + 2)
    if words in NOT_RELEASED:
        two.tokens(prompt, kv_transfer_params=good)


def test_vllms_router(servers, tmp_path):
    source, target = servers.one, servers.two
    router = copy.copy(target)
    router.url = f"http://127.0.0.1:{(port := unused_port())}"
    command = ["vllm-router", "--vllm-pd-disaggregation", "--host=127.0.0.1", f"--port={port}"]
    command += ["--prefill", source.url, "--decode", target.url, "--log-level=error"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={unused_port()}"]
    prompt, loaded = make_prompt(11), loaded_tokens(target)

    def tokens():
        assert process.poll() is None
        with contextlib.suppress(OSError, Refused):
            return router.tokens(prompt)

    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            assert eventually(tokens) == alone(source, prompt)
        finally:
            process.kill()
    eventually(lambda: loaded_tokens(target) == loaded + len(prompt))


def test_decode_serves_others_while_prefill_is_frozen(servers):
    source, target = servers.one, servers.two
    prompt, failed = make_prompt(12), failed_reads(target)
    expected, params = alone(source, prompt), prefill(source, prompt)
    with source.frozen(), ThreadPoolExecutor() as threads:
        waiting = threads.submit(target.tokens, prompt, kv_transfer_params=params, timeout=90)
        eventually(lambda: target.metric("vllm:num_requests_waiting"))
        assert alone(target, prompt, 1) == expected[:1]
        assert not waiting.done()
        assert waiting.result() == expected
    eventually(lambda: failed_reads(target) == failed + 2)
    check_hand_over(source, target, 13)
