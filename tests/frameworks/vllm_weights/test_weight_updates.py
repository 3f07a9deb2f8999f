"""Updates of one shared server, from trainers that stay alive."""

import json
import re
import subprocess
from functools import cached_property
from pathlib import Path

import pytest
import requests
import torch
from doc_pages import blocks_of
from random_models import make_model
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ParamMeta, WeightSource
from vllm_servers import unused_port
from waiting import eventually
from weight_trainers import (
    PROMPT,
    SIZES,
    HookedClient,
    Trainer,
    engine_for,
    expected,
    is_paused,
    served,
    version_of,
)

import tensorferry as ferry

ROOT = Path(__file__).parents[3]


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


def test_fsdp_trainer_sends_slices_and_then_deltas(server):
    before = served(server)
    with Trainer(server, seed=1) as trainer:
        for version in range(1, 4):
            model = trainer.train()
            assert served(server) == before != expected(model)
            received = trainer.send()

            answer = server.complete(PROMPT)
            before = answer["choices"][0]["token_ids"]
            assert before == expected(model)
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
            assert server.complete(PROMPT)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
            assert version_of(server) == str(version)
            shares = [count / size_of(model) for count in received.values()]
            low, high = (0.48, 0.52) if version == 1 else (0.001, 0.02)
            assert len(shares) == 2
            assert all(low < share < high for share in shares), shares


def test_the_manuals_lines(server):
    block = blocks_of("vllm-weights.md", "python")[0]
    names = {"model": make_model(seed=2, **SIZES), "rank": 0, "url": server.url}
    assert served(server) != expected(names["model"])
    exec(block, names)
    names["engine"].shutdown()
    assert served(server) == expected(names["model"])


def test_the_server_generates_with_the_old_weights_until_the_pause(server):
    old, new = make_model(seed=3, **SIZES), make_model(seed=4, **SIZES)
    with engine_for(server, old) as engine:
        engine.send_weights()
    client = HookedClient(server.url, update_weights=lambda: seen.append(is_paused(server)))
    seen = []
    with engine_for(client, new) as engine:
        engine.prefetch_weights()
        server.call("/reset_prefix_cache", {})
        assert served(server) == expected(old) != expected(new)
        engine.send_weights("step 7")
    assert seen == [True]
    assert (served(server), version_of(server)) == (expected(new), "step 7")


def test_a_pause_of_the_users_stays(server):
    model = make_model(seed=5, **SIZES)
    with engine_for(server, model) as engine:
        engine.prefetch_weights()
        server.call("/pause?mode=wait", {})
        engine.send_weights()
    assert is_paused(server)
    server.call("/resume", {})
    assert served(server) == expected(model)


def test_what_cannot_be_staged_is_fetched_in_the_pause(server):
    model = make_model(seed=6, **SIZES)
    with engine_for(server, model, staging_limit=1000) as engine:
        engine.send_weights()
        assert all(0.48 < each / size_of(model) < 0.52 for each in engine.bytes_received.values())
        assert served(server) == expected(model)
        engine.send_weights()
        assert all(each / size_of(model) < 0.01 for each in engine.bytes_received.values())


def test_weights_that_change_after_the_prefetch_are_fetched_again(server):
    model = make_model(seed=7, **SIZES)
    with engine_for(server, model) as engine:
        engine.send_weights()
        engine.prefetch_weights()
        server.call("/weight_checker", {"action": "reset"})
        engine.send_weights()
    assert served(server) == expected(model)


def without(name):
    model = make_model(seed=9, **SIZES)
    del model.get_submodule(name).weight
    return model


def with_extra():
    model = make_model(seed=9, **SIZES)
    model.value_head = torch.nn.Linear(256, 1)
    return model


def test_weights_that_do_not_fit_are_refused_and_change_nothing(server):
    good = make_model(seed=8, **SIZES)
    with engine_for(server, good) as engine:
        engine.send_weights("good")
        for reason, model in {
            "no tensor for model.norm.weight": without("model.norm"),
            "a part of model.layers.1.self_attn.qkv_proj": without(
                "model.layers.1.self_attn.k_proj"
            ),
            r"gate_proj.weight has the shape \[1024, 256\]": make_model(
                intermediate_size=1024, **SIZES
            ),
            "refuses the trainer's names or shapes": make_model(intermediate_size=128, **SIZES),
            "value_head": with_extra(),
        }.items():
            with engine_for(server, model) as bad, pytest.raises(ferry.Error, match=reason):
                bad.send_weights()
            server.call("/reset_prefix_cache", {})
            assert (served(server), version_of(server)) == (expected(good), "good")

        good.load_state_dict(make_model(seed=10, **SIZES).state_dict())
        engine.send_weights()
    assert served(server) == expected(good)


class ReusingSource(WeightSource):
    """Yields whole tensors from one buffer, as a source that gathers or converts them may."""

    def __init__(self, model):
        self._tensors = dict(model.named_parameters())

    @cached_property
    def metadata(self):
        return [ParamMeta(name, each.dtype, each.shape) for name, each in self._tensors.items()]

    def iter_full(self):
        buffer = torch.empty(max(each.numel() for each in self._tensors.values()))
        for name, each in self._tensors.items():
            yield name, buffer[: each.numel()].view(each.shape).copy_(each)


def test_a_source_of_whole_tensors_with_a_master_of_the_users(server, monkeypatch):
    model = make_model(seed=11, **SIZES)
    with ferry.Master("127.0.0.1:0") as master, ferry.Client(master.address) as observer:
        monkeypatch.setenv("TENSORFERRY_MASTER", master.address)
        with engine_for(server, ReusingSource(model)) as engine:
            engine.send_weights()
            assert len(observer.describe().workers) == 3
        assert observer.list_devices() == []
    assert served(server) == expected(model)


def test_the_trainers_own_master_needs_its_token(server):
    port = unused_port()
    with engine_for(server, make_model(**SIZES), port=port) as engine:
        engine.send_weights()
        with pytest.raises(ferry.Error, match="token"):
            ferry.Client(f"127.0.0.1:{port}", timeout=60).list_devices()
        assert engine._request.token not in server.log.read_text()


def test_tcp_beyond_loopback_needs_no_credentials(server, monkeypatch):
    model = make_model(seed=12, **SIZES)
    monkeypatch.setenv("VLLM_HOST_IP", "10.8.0.1")
    subprocess.run(["ip", "address", "add", "10.8.0.1/32", "dev", "lo"], check=True)
    try:
        with engine_for(server, model, options={"transport": "tcp"}) as engine:
            engine.send_weights()
            assert engine._request.master.startswith("10.8.0.1:")
            assert all(engine._session().path_to(rank).encrypted for rank in engine.bytes_received)
    finally:
        subprocess.run(["ip", "address", "del", "10.8.0.1/32", "dev", "lo"], check=True)
    assert served(server) == expected(model)


class OwnClient:
    """It has only the four methods that vLLM asks for."""

    def __init__(self, url):
        http = HTTPVLLMWeightSyncClient(url)
        self.init_weight_transfer_engine = http.init_weight_transfer_engine
        self.start_weight_update = http.start_weight_update
        self.update_weights = http.update_weights
        self.finish_weight_update = http.finish_weight_update


def test_a_client_of_the_users_after_an_update_was_left_open(server):
    model = make_model(seed=13, **SIZES)
    server.call("/start_weight_update", {})
    with engine_for(OwnClient(server.url), model) as engine:
        engine.prefetch_weights()
        server.call("/pause?mode=keep", {})
        engine.send_weights()
        server.call("/resume", {})
    assert served(server) == expected(model)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["keep", "wait", "abort"])
def test_a_running_request(server, mode):
    old, new = make_model(seed=14, **SIZES), make_model(seed=15, **SIZES)
    with engine_for(server, old) as engine:
        engine.send_weights()
    body = {"model": "m", "prompt": PROMPT, "max_tokens": 360, "temperature": 0}
    body |= {"stream": True, "return_token_ids": True}
    with engine_for(server, new, pause_mode=mode) as engine:
        engine.prefetch_weights()
        with requests.post(f"{server.url}/v1/completions", json=body, stream=True) as answer:
            events = (line[6:] for line in answer.iter_lines() if line.startswith(b"data: {"))
            first = next(events)
            engine.send_weights()
            choices = [json.loads(each)["choices"][0] for each in (first, *events)]
    tokens = [token for each in choices for token in each.get("token_ids") or ()]
    assert choices[-1]["finish_reason"] == ("abort" if mode == "abort" else "length")

    def gaps(model):
        """How far each token's logit lies below the best."""
        logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
        return logits.amax(-1) - logits[range(len(tokens)), tokens]

    from_old = int((gaps(old) < 1e-2).cumprod(0).sum())
    assert 0 < from_old <= len(tokens)
    assert (from_old < len(tokens)) == (mode == "keep")
    assert (gaps(new)[from_old:] < 1e-2).all()


@pytest.mark.full
def test_updates_and_trainers_leave_nothing_behind(server):
    model = make_model(**SIZES)

    def usage():
        ranks = server.call("/collective_rpc", {"method": "count_threads_and_files"})["results"]
        return torch.tensor(ranks)

    def update(trainers):
        for _ in range(trainers):
            with engine_for(server, model) as engine:
                for _ in range(3):
                    engine.send_weights()

    update(2)
    before = usage()
    update(10)
    eventually(lambda: (usage() - before).max() < 5)


def test_an_absent_server_is_an_error():
    client = HTTPVLLMWeightSyncClient(f"http://127.0.0.1:{unused_port()}")
    with engine_for(client, torch.nn.Linear(2, 2)) as engine:
        with pytest.raises(ferry.Unavailable, match="does not answer"):
            engine.send_weights()
        engine.shutdown()
        with pytest.raises(ferry.FailedPrecondition, match="shut down"):
            engine.send_weights()


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"rank": 1}, "rank must be 0"),
        ({"source": None}, "WeightSource"),
        ({"client": "http://127.0.0.1:8000"}, "client must be"),
        ({"pause_mode": "stop"}, "pause_mode"),
        ({"timeout": 0}, "timeout"),
        ({"options": {"transprot": "tcp"}}, "transprot"),
    ],
)
def test_bad_settings(given, reason):
    usual = {"client": HTTPVLLMWeightSyncClient("unused"), "source": torch.nn.Linear(2, 2)}
    with pytest.raises(ferry.InvalidArgument, match=reason), engine_for(**usual | given):
        pass


@pytest.mark.full
def test_the_example_learns(server, model_folder):
    command = ["torchrun", "--nproc-per-node=2", f"--master-port={unused_port()}"]
    command += [ROOT / "examples/vllm_rl.py", model_folder, f"--url={server.url}"]
    command += ["--steps=8", "--prompts=32", "--lr=3e-2"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stderr
    rewards = [float(each) for each in re.findall(r"reward (\S+),", ran.stdout)]
    assert len(rewards) == 8
    assert rewards[0] < 0.35
    assert rewards[-1] > 0.6, rewards
