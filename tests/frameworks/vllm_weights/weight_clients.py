"""Updates a vLLM that has no HTTP server. Usage: weight_clients.py CLIENT MODEL_FOLDER."""

import os
import sys
import uuid

import ray
from random_models import make_model
from vllm import LLM, AsyncEngineArgs, SamplingParams
from vllm.distributed.weight_transfer import LLMWeightSyncClient, RayVLLMWeightSyncClient
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor import Executor
from weight_trainers import PROMPT, SIZES, engine_for, expected

OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 32 << 20,
    "block_size": 32,
    "kernel_config": {"enable_jit_warmup": False},
    "weight_transfer_config": {"backend": "tensorferry"},
}
REQUEST = {"prompt_token_ids": PROMPT}, SamplingParams(temperature=0, max_tokens=8)


class SyncRollout(LLM):
    def tokens(self):
        return list(self.generate(*REQUEST)[0].outputs[0].token_ids)


class AsyncRollout(AsyncLLM):
    def __init__(self, **options):
        config = AsyncEngineArgs(**options).create_engine_config()
        super().__init__(config, Executor.get_class(config), log_stats=False)

    async def tokens(self):
        outputs = [each async for each in self.generate(*REQUEST, uuid.uuid4().hex)]
        return list(outputs[-1].outputs[0].token_ids)


def check(client, tokens):
    model = make_model(**SIZES)
    with engine_for(client, model) as engine:
        for seed in 1, 2:
            model.load_state_dict(make_model(seed=seed, **SIZES).state_dict())
            assert tokens() != expected(model)  # It also fills the prefix cache.
            engine.send_weights()
            assert tokens() == expected(model)
    print("the tokens are transformers'")


def main(kind, folder):
    if kind == "llm":
        llm = SyncRollout(model=folder, **OPTIONS)
        check(LLMWeightSyncClient(llm), llm.tokens)
        return
    os.environ["PYTHONPATH"] += f":{os.path.dirname(__file__)}"
    os.environ["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "0"  # CUDA_VISIBLE_DEVICES must stay.
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    try:
        rollout = ray.remote(SyncRollout if kind == "ray_llm" else AsyncRollout)
        actor = rollout.remote(model=folder, **OPTIONS)
        check(RayVLLMWeightSyncClient(actor), lambda: ray.get(actor.tokens.remote(), timeout=600))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
