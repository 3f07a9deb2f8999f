"""Each kind of cache that a CPU can run, between real servers of different parallel sizes."""

import pytest
from disaggregation import (
    DEVELOPMENT,
    alone,
    assert_all_blocks_free,
    check_hand_over,
    connector,
    handed_over,
    posing_as,
    uncached,
)
from random_models import greedy_tokens, make_prompt, save_model
from vllm_servers import Refused, Server, unused_port

pytestmark = pytest.mark.full

WINDOWS = {
    "kind": "ministral",
    "head_dim": 32,
    "sliding_window": 64,
    "layer_types": ["sliding_attention", "full_attention"],
}
MAMBA = {
    "kind": "falcon_h1",
    "head_dim": 32,
    "mamba_d_ssm": 256,
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_n_groups": 2,
    "mamba_d_state": 32,
    "mamba_chunk_size": 32,
}
MLA = {
    "kind": "deepseek_v3",
    "num_key_value_heads": 8,
    "first_k_dense_replace": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
# The model, the second server's parallelism, and the tokens that decode computes itself.
CASES = {
    "replicated heads": ({"num_key_value_heads": 1}, "-tp=2", 0),
    "MLA": (MLA, "-tp=2", 0),
    "sliding windows": (WINDOWS, "-tp=2", 1),
    "Mamba": (MAMBA, "-tp=2", 1),
    "pipeline stages": ({}, "-pp=2", 0),
}


@pytest.mark.parametrize("case", CASES)
def test_both_directions(tmp_path, case):
    sizes, parallelism, tail = CASES[case]
    model = save_model(folder := tmp_path / "model", **sizes)
    env = DEVELOPMENT | {"TENSORFERRY_MASTER": f"127.0.0.1:{unused_port()}"}
    with (
        Server(folder, tmp_path / "1.log", connector("kv_both", embed_master=True), env=env) as one,
        Server(folder, tmp_path / "2.log", connector("kv_both"), parallelism, env=env) as two,
    ):
        one.wait_ready(), two.wait_ready()
        assert alone(one, make_prompt(0)) == greedy_tokens(model, make_prompt(0))
        for source, target in (one, two), (two, one):
            # Around the ends of a block and of a window.
            for length in 2, 32, 33, 95, 96, 97, 128, 129, 300:
                check_hand_over(source, target, length, length, tail)

            turn, salt = make_prompt(1, 200), uncached()
            for prompt in turn, turn, turn + make_prompt(2, 90):
                assert handed_over(source, target, prompt, **salt) == alone(source, prompt)

            prompt = make_prompt(3, 127)
            wrong = posing_as(source, make_prompt(4, 127), target, prompt)
            assert target.tokens(prompt, kv_transfer_params=wrong, **uncached()) != alone(
                one, prompt
            )
        assert_all_blocks_free(one, two)


def test_another_model_and_dtype_are_refused_by_name(tmp_path):
    save_model(tmp_path / "first")
    save_model(tmp_path / "second", seed=1)
    env = DEVELOPMENT | {"TENSORFERRY_MASTER": f"127.0.0.1:{unused_port()}"}
    producer = connector("kv_producer", embed_master=True)
    consumer = connector("kv_consumer"), "--dtype=bfloat16", "--block-size=64"
    with (
        Server(tmp_path / "first", tmp_path / "prefill.log", producer, env=env) as source,
        Server(tmp_path / "second", tmp_path / "decode.log", *consumer, env=env) as target,
    ):
        with pytest.raises(Refused):
            handed_over(source.wait_ready(), target.wait_ready(), make_prompt(0))
        said = target.log.read_text()
        assert f"model is '{tmp_path}/first' there and '{tmp_path}/second' here" in said
        assert "dtype is 'float32' there and 'bfloat16' here" in said
        assert "block size is '32' there and '64' here" in said
        assert_all_blocks_free(source, target)
