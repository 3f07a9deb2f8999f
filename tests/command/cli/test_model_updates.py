"""`fetch` into a path that holds an earlier version."""

import json
import os
import signal

import numpy as np
import pytest
from conftest import finish
from safetensors.numpy import load_file, save

BLOCK = 64 << 10
MIB = 1 << 20
FIRST, SECOND = "model-1.safetensors", "unet/model.safetensors"


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, MIB, np.uint8)


def model(changed=False):
    """Four tensors and a file of 1 MiB each. `changed` alters a byte in three of them."""
    a, b, c, d, tokens = map(noise, range(5))
    if changed:
        a[5], d[-1], tokens[300_000] = ~a[5], ~d[-1], ~tokens[300_000]
    return {
        FIRST: save({"a": a, "b": b.reshape(512, -1)}),
        SECOND: save({"a": c, "d": d, "none": np.ones(0)}),
        "tokenizer.json": tokens.tobytes(),
        "empty.txt": b"",
    }


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def tree(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class Models:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder

    def start(self, *arguments):
        return self.cluster.commands.start(*arguments, "--master", self.cluster.address)

    def publish(self, files, *flags):
        publisher = self.start("publish", make(self.folder / "source", files), "--as=m", *flags)
        assert publisher.stdout.readline().startswith("published"), finish(publisher)
        return publisher

    def fetch(self, path, *flags):
        result = finish(self.start("fetch", "m", path, *flags))
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def received(self, path, *flags):
        return json.loads(self.fetch(path, "--json", *flags))["bytes_received"]


@pytest.fixture
def models(cluster, tmp_path):
    return Models(cluster, tmp_path)


@pytest.fixture
def old(tmp_path):
    return make(tmp_path / "old", model())


@pytest.mark.parametrize("transport", ["--transport=shm", "--transport=tcp"])
def test_only_the_blocks_that_differ_move(models, old, transport):
    publisher = models.publish(model(changed=True), "--readers=2", transport)
    assert 3 * BLOCK <= models.received(old, transport) < 4 * BLOCK
    assert tree(old) == model(changed=True)
    assert models.received(old, transport) < BLOCK
    assert finish(publisher).returncode == 0


def test_report_mentions_what_was_received_only_if_it_was_less(models, old, tmp_path):
    models.publish(model(changed=True))
    assert "received" not in models.fetch(tmp_path / "new")
    assert 5 * MIB < models.received(f"{tmp_path}/newer/") < 5 * MIB + BLOCK
    assert "; received only 19" in models.fetch(old)


def test_single_file_is_updated(models, tmp_path):
    path = tmp_path / "one.safetensors"
    publisher = models.publish(model(), "--readers=1")
    models.fetch(path)
    assert finish(publisher).returncode == 0
    models.publish(model(changed=True), "--version=1")
    # One file has no place for the tokenizer, which so moves whole.
    assert models.received(path) < MIB + 3 * BLOCK
    models.fetch(fresh := tmp_path / "fresh.safetensors")
    assert path.read_bytes() == fresh.read_bytes()
    assert len(load_file(path)) == 5


@pytest.mark.parametrize(
    "tensor",
    [{"new": noise(9)}, {"a": noise(0).view(np.int8)}, {"a": noise(0).reshape(2, -1)}],
    ids=["name", "dtype", "shape"],
)
def test_tensor_without_a_match_moves_whole_and_the_rest_is_reused(models, old, tensor):
    files = model() | {FIRST: save({"a": noise(0), "b": noise(1).reshape(512, -1)} | tensor)}
    models.publish(files)
    assert MIB <= models.received(old) < MIB + BLOCK
    assert tree(old) == files


def as_dangling_link(path):
    path.unlink()
    path.symlink_to("nowhere")


def as_npy(path):
    with path.open("wb") as file:
        np.save(file, noise(0))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: os.truncate(path, MIB),
        lambda path: path.write_bytes(b"\xff" * 100),
        as_dangling_link,
        as_npy,
    ],
    ids=["missing", "truncated", "no header", "dangling link", "npy"],
)
def test_damaged_file_moves_whole_and_the_rest_is_reused(models, old, damage):
    damage(old / FIRST)
    models.publish(model())
    assert 2 * MIB <= models.received(old) < 2 * MIB + BLOCK
    assert tree(old) == model()


def test_what_the_model_does_not_replace_is_not_read(models, old):
    os.mkfifo(old / "pipe")
    (old / "loop").symlink_to(old)
    with (old / "huge").open("wb") as file:
        file.truncate(8 << 40)  # Sparse.
    models.publish(model())
    assert models.received(old) < BLOCK


@pytest.mark.parametrize("name", [FIRST, "tokenizer.json"])
def test_pipe_in_a_files_place_is_refused_and_nothing_changes(models, old, name):
    (old / name).unlink()
    os.mkfifo(old / name)
    before = tree(old)
    models.publish(model(changed=True))
    result = finish(models.start("fetch", "m", old))
    assert (result.returncode, "not a regular file" in result.stderr) == (1, True)
    assert tree(old) == before


def test_links_are_read_and_replaced_but_not_written_through(models, old, tmp_path):
    (old / FIRST).rename(blob := tmp_path / "blob")
    (old / FIRST).symlink_to(blob)
    models.publish(model(changed=True))
    assert models.received(old) < 4 * BLOCK
    assert (tree(old), blob.read_bytes()) == (model(changed=True), model()[FIRST])


def test_updated_reader_serves_whole_models_and_updates(models, old, tmp_path):
    publisher = models.publish(model(changed=True), "--readers=1")
    relay = models.start("fetch", "m", old, "--serve")
    assert "received only" in relay.stdout.readline()
    assert finish(publisher).returncode == 0
    other = make(tmp_path / "other", model())
    assert models.received(other) < 4 * BLOCK
    models.fetch(tmp_path / "new")
    assert tree(other) == tree(tmp_path / "new") == model(changed=True)
    relay.send_signal(signal.SIGTERM)
    assert finish(relay).returncode == 0


def test_missing_version_is_reported_and_leaves_the_files(models, old):
    result = finish(models.start("fetch", "m", old, "--timeout=1"))
    assert (result.returncode, "nothing has been published" in result.stderr) == (1, True)
    publisher = models.publish(model(changed=True), "--version=3")
    publisher.send_signal(signal.SIGTERM)
    assert finish(publisher).returncode == 0
    result = finish(models.start("fetch", "m", old, "--version=3"))
    assert (result.returncode, "that version is gone" in result.stderr) == (1, True)
    assert tree(old) == model()
