"""Reinforcement learning with an FSDP2 trainer and a vLLM server, which gets each step's weights.

    pip install vllm
    export MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
    CUDA_VISIBLE_DEVICES=0 VLLM_SERVER_DEV_MODE=1 vllm serve $MODEL --host 127.0.0.1 \\
        --weight-transfer-config '{"backend": "tensorferry"}' &
    CUDA_VISIBLE_DEVICES=1,2 torchrun --nproc-per-node 2 examples/vllm_rl.py $MODEL

The server samples continuations of random prompts, and the trainer does REINFORCE on them. The
reward is a toy: a token earns 1 if its id is a multiple of four. The server's mean reward can rise
from about 0.25 only because the new weights reach it.
"""

import argparse
import json
import os
import time
import urllib.error
import urllib.request
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    ModuleSource,
    WeightTransferTrainerFactory,
)

from tensorferry.integrations.vllm.weights import TensorferryTrainerInitInfo

PROMPT_LENGTH, NEW_TOKENS = 4, 8


def call(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as answer:
        return json.load(answer)


def wait_for_server(url: str) -> str:
    """Returns the name of its model."""
    deadline = time.monotonic() + 900
    while True:
        try:
            return str(call(f"{url}/v1/models")["data"][0]["id"])
        except urllib.error.URLError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def sample(url: str, served: str, prompts: torch.Tensor) -> torch.Tensor:
    body = {
        "model": served,
        "prompt": prompts.tolist(),
        "max_tokens": NEW_TOKENS,
        "ignore_eos": True,
        "temperature": 1,
        "top_p": 1,
        "top_k": 0,
        "return_token_ids": True,
    }
    choices = sorted(call(f"{url}/v1/completions", body)["choices"], key=lambda each: each["index"])
    return torch.tensor([each["token_ids"] for each in choices])


def load_sharded(name: str, device: torch.device) -> Any:
    """Its own weights are float32. On a GPU it computes in bfloat16."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None)
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="REINFORCE with a vLLM server")
    parser.add_argument("model", help="the model that the server has loaded")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--prompts", type=int, default=64, help="for each rank and step")
    parser.add_argument("--lr", type=float, default=3e-5)
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = load_sharded(options.model, device)
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)
    served = wait_for_server(options.url)

    engine = WeightTransferTrainerFactory.trainer_init(
        TensorferryTrainerInitInfo(rank=rank),
        client=HTTPVLLMWeightSyncClient(options.url),
        source=ModuleSource(model),
    )
    for step in range(options.steps):
        engine.send_weights()  # The first one replaces what an earlier run may have left.

        prompts = torch.randint(model.config.vocab_size, (options.prompts, PROMPT_LENGTH))
        tokens = sample(options.url, served, prompts).to(device)
        rewards = (tokens % 4 == 0).float()

        inputs = torch.cat([prompts.to(device), tokens[:, :-1]], dim=1)
        logits = model(inputs, use_cache=False).logits[:, -NEW_TOKENS:].float()
        log_probabilities = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        loss = -((rewards - rewards.mean()) * log_probabilities).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        reward = rewards.mean() / dist.get_world_size()
        dist.all_reduce(reward)
        if rank == 0:
            received = sum(engine.bytes_received.values()) / 1e6
            print(
                f"step {step}: reward {reward:.3f}, after {received:.1f} MB of weights", flush=True
            )
    engine.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
