"""Models that vLLM can plan only in part or not at all, and vLLM's other clients and layouts."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from random_models import make_model, save_model
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient
from vllm_servers import Refused
from weight_trainers import SIZES, engine_for, expected, served, start_server

import tensorferry as ferry

pytestmark = pytest.mark.full

# Its loader reorders and joins the rows of `query_key_value`, which a plan cannot express.
FALCON = {"kind": "falcon", "new_decoder_architecture": True, "num_kv_heads": 4, "bias": True}


def size_of(model, part=""):
    return sum(each.nbytes for name, each in model.named_parameters() if part in name)


def test_a_model_that_is_planned_in_part(tmp_path):
    first = save_model(tmp_path, **FALCON)
    with start_server(tmp_path, "--tensor-parallel-size=2") as server:
        model = make_model(seed=1, **FALCON)
        whole = size_of(model, "query_key_value")
        with engine_for(server.wait_ready(), model) as engine:
            engine.prefetch_weights()
            assert served(server) == expected(first) != expected(model)
            engine.send_weights()
            assert served(server) == expected(model)
            share = whole + (size_of(model) - whole) / 2
            assert list(engine.bytes_received.values()) == pytest.approx([share] * 2, rel=0.02)
            engine.send_weights()
            assert max(engine.bytes_received.values()) < whole / 100
            assert served(server) == expected(model)

        model = make_model(seed=2, **FALCON)
        with engine_for(server, model, staging_limit=0) as engine:
            engine.send_weights()
        assert served(server) == expected(model)


def test_a_model_without_a_plan(tmp_path):
    """vLLM also reloads by layers with online quantization, offloading or LoRA."""
    first = save_model(tmp_path, **SIZES)
    with start_server(tmp_path, env={"VLLM_RELOAD_MODE": "layerwise"}) as server:
        server.wait_ready()
        for seed, limit in (1, 1 << 30), (2, 0):
            model = make_model(seed=seed, **SIZES)
            with engine_for(server, model, staging_limit=limit) as engine:
                engine.send_weights()
            assert list(engine.bytes_received.values()) == pytest.approx([size_of(model)], rel=0.01)
            assert served(server) == expected(model) != expected(first)
        assert "All weights will go through load_weights" in server.log.read_text()

        partial = make_model(seed=3, **SIZES)
        del partial.model.layers[1].self_attn.k_proj.weight

        def fail():
            reason = "a part of model.layers.1.self_attn.qkv_proj"
            with engine_for(server, partial) as engine, pytest.raises(ferry.Error, match=reason):
                engine.send_weights()
            with pytest.raises(Refused, match="paused"):
                served(server)

        fail()
        model = make_model(seed=4, **SIZES)
        with engine_for(server, model, staging_limit=0) as engine:
            engine.send_weights()
        assert served(server) == expected(model)

        fail()
        server.call("/resume", {})
        with pytest.raises((Refused, ConnectionError)):
            served(server)
        assert "a weight update failed part-way" in server.log.read_text()


def test_data_parallel_ranks_in_bfloat16(tmp_path):
    """Tokens in bfloat16 may differ from transformers', so vLLM's own load is the reference."""
    model = save_model(tmp_path, seed=1, **SIZES)
    options = "--dtype=bfloat16", "--data-parallel-size=2", "--api-server-count=1"
    # Unless this is set, to any value, vLLM wants a NUMA node for each rank.
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with start_server(tmp_path, *options, env=env) as server:

        def checksums():
            return server.call("/weight_checker", {"action": "checksum"})["checksums"]

        server.wait_ready()
        loaded = checksums()
        server.call("/weight_checker", {"action": "reset"})
        assert all(each != loaded[name] for name, each in checksums().items())
        with engine_for(server, model) as engine:
            engine.send_weights()
            assert checksums() == loaded
            half = size_of(model) / 2
            assert list(engine.bytes_received.values()) == pytest.approx([half] * 2, rel=0.01)

            with torch.no_grad():
                for each in model.parameters():  # It changes every element, as a step does.
                    each.mul_(1 + 2e-5 * torch.randn_like(each).sign())
            engine.send_weights()
            assert checksums() != loaded
            assert max(engine.bytes_received.values()) < half / 50

        # Only the first of the two ranks takes this update.
        client = HTTPVLLMWeightSyncClient(server.url)
        update = client.update_weights
        client.update_weights = lambda info: update([info, info | {"version": -1}])
        with engine_for(client, make_model(seed=1, **SIZES)) as engine:
            with pytest.raises(ferry.Error, match="not receiving that update"):
                engine.send_weights()
            with pytest.raises(Refused, match="paused"):
                served(server)
            client.update_weights = update
            engine.send_weights()
        assert checksums() == loaded
        assert served(server)


@pytest.mark.parametrize("client", ["llm", "ray_llm", "ray_async_llm"])
def test_other_clients(tmp_path, client):
    save_model(tmp_path, **SIZES)
    command = [sys.executable, Path(__file__).with_name("weight_clients.py"), client, tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stdout[-4000:] + ran.stderr[-8000:]
    assert "the tokens are transformers'" in ran.stdout
