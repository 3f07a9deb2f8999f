"""`inspect` describes a version without fetching it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from conftest import ODD_NAME, assert_times_out
from sparse_changes import assert_not_fetched

import tensorferry as ferry


def test_it_gives_what_a_fetch_would_allocate_and_is_no_fetch(pair):
    table = torch.ones(5, 3)
    tensors = {"wte": table, ODD_NAME: np.array(7), "none": torch.ones(0, 2), "lm_head": table}
    published = pair.a.publish("policy", tensors, version=4, meta={"a": 1}, dtype=torch.bfloat16)
    info = pair.b.inspect("policy")
    assert isinstance(info, ferry.VersionInfo)
    assert (info.version, info.run, info.meta) == (4, published.run, {"a": 1})
    assert list(info.items()) == [
        ("wte", ferry.TensorInfo((5, 3), "bfloat16")),
        (ODD_NAME, ferry.TensorInfo((), "int64")),
        ("none", ferry.TensorInfo((0, 2), "bfloat16")),
        ("lm_head", ferry.TensorInfo((5, 3), "bfloat16")),
    ]
    assert_not_fetched(published)
    assert (published.retire(timeout=0), published.bytes_sent) == (0, 0)


def test_shapes_are_those_of_the_whole_and_names_those_of_all_publishers(join):
    for rank in range(2):
        shard = ferry.Shard(np.ones((2, 3), np.float32), (2 * rank, 0), (4, 3))
        tensors = {"w": shard, f"stage {rank}": np.ones(1)}
        join(f"trainer/{rank}").publish("policy", tensors, publishers=2)
    shapes = {name: tensor.shape for name, tensor in join("reader/0").inspect("policy").items()}
    assert shapes == {"w": (4, 3), "stage 0": (1,), "stage 1": (1,)}


def test_versions_are_chosen_as_by_fetch(pair):
    assert_times_out(partial(pair.b.inspect, "policy"), "nothing has been published")
    for version in 1, 2, 3:
        pair.a.publish("policy", {"w": np.ones(version)}, version=version)
    assert pair.b.inspect("policy")["w"].shape == (3,)
    assert pair.b.inspect("policy", 2)["w"].shape == (2,)
    with pytest.raises(ferry.Aborted):
        pair.b.inspect("policy", 1)
    with pytest.raises(ferry.NotFound):
        pair.b.inspect("policy", 0)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(pair.b.inspect, "policy", 4)
        pair.a.publish("policy", {"w": np.ones(4)}, version=4)
        assert waiting.result()["w"].shape == (4,)


def test_reader_that_serves_describes_the_version_after_its_publisher(pair):
    with pair.a.publish("policy", {"w": np.ones(2, np.int8)}):
        pair.b.fetch("policy", serve=True)
    assert pair.a.inspect("policy") == {"w": ferry.TensorInfo((2,), "int8")}
