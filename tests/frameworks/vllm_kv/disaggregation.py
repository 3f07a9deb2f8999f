"""Does what a router does, so that tests can step in between prefill and decode."""

import json
import uuid

from random_models import make_prompt
from waiting import eventually

from tensorferry import Client

# As the routers of NixlConnector ask for a prefill.
FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}

# The first opens /reset_prefix_cache and /pause. The second is for a machine under load.
DEVELOPMENT = {"VLLM_SERVER_DEV_MODE": "1", "TENSORFERRY_HEARTBEAT_MISSES": "15"}


def connector(role, policy="fail", **settings):
    config = {
        "kv_connector": "TensorferryConnector",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": settings,
    }
    return f"--kv-transfer-config={json.dumps(config)}"


def prefill(server, prompt, **fields):
    return server.complete(prompt, 1, kv_transfer_params=FOR_PREFILL, **fields)[
        "kv_transfer_params"
    ]


def uncached():
    """Keeps a request apart from every other in the prefix cache."""
    return {"cache_salt": uuid.uuid4().hex}


def alone(server, prompt, count=8):
    return server.tokens(prompt, count, **uncached())


def handed_over(source, target, prompt, count=8, **fields):
    return target.tokens(prompt, count, kv_transfer_params=prefill(source, prompt), **fields)


def posing_as(source, other, target, prompt):
    """Parameters that pass for the prompt's and have another prompt's blocks, for a control."""
    right, wrong = prefill(source, prompt), prefill(source, other)
    target.tokens(prompt, kv_transfer_params=right, **uncached())
    wrong["tensorferry"]["prompt_digest"] = right["tensorferry"]["prompt_digest"]
    return wrong


def loaded_tokens(server):
    return server.metric("vllm:external_prefix_cache_hits_total")


def check_hand_over(source, target, seed, length=150, tail=0):
    """The tokens are a lone server's, and decode loaded the prompt rather than computing it."""
    prompt = make_prompt(seed, length)
    loaded, failed = loaded_tokens(target), failed_reads(target)
    assert handed_over(source, target, prompt, **uncached()) == alone(source, prompt)
    eventually(lambda: loaded_tokens(target) == loaded + length - tail)
    assert failed_reads(target) == failed


def failed_reads(server):
    return server.metric("vllm:tensorferry_failed_reads_total")


def leases(master):
    with Client(master, timeout=60) as client:
        return client.describe().leases


def assert_all_blocks_free(*servers):
    """vLLM resets its prefix cache only if no request or lease holds a block."""
    for server in servers:
        eventually(lambda server=server: server.call("/reset_prefix_cache", {})["success"])
