"""`publish` and `fetch`."""

import json
import os
import pty
import signal

import numpy as np
import pytest
from conftest import finish
from safetensors.numpy import load_file, save_file

INDEX = "model.safetensors.index.json"
SHARDS = {
    "model-00001-of-00002.safetensors": {"wte": np.arange(3_000_000.0), "flag": np.array(True)},
    "model-00002-of-00002.safetensors": {"ln": np.ones((3, 1), np.float16), "none": np.ones(0)},
}


@pytest.fixture
def model(tmp_path):
    """As in Hugging Face's cache, its files are links."""
    folder, blobs = tmp_path / "my model", tmp_path / "blobs"
    (folder / "onnx").mkdir(parents=True)
    blobs.mkdir()
    for name, tensors in SHARDS.items():
        save_file(tensors, blobs / name, {"format": "pt", "note": "é"})
        (folder / name).symlink_to(blobs / name)
    weight_map = {tensor: name for name, tensors in SHARDS.items() for tensor in tensors}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    (folder / "empty.txt").touch()
    (folder / "pytorch_model.bin").write_text("the same weights")
    save_file({"wte": np.zeros(1)}, folder / "consolidated.safetensors")
    return folder


def start(cluster, *arguments, **options):
    return cluster.commands.start(*arguments, "--master", cluster.address, **options)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_folder_arrives_byte_for_byte_or_as_one_file(cluster, model, tmp_path):
    copy = start(cluster, "fetch", "my model", tmp_path / "new/copy", "--json")
    publisher = start(cluster, "publish", f"{model}/", "--readers", 2, "--version", 4)
    merged = start(cluster, "fetch", "my model", tmp_path / "one.safetensors", "--version", 4)
    results = [finish(each) for each in (copy, merged, publisher)]
    assert [(each.returncode, each.stderr) for each in results] == [(0, "")] * 3
    assert "left out: consolidated.safetensors, pytorch_model.bin\n" in results[2].stdout
    assert json.loads(results[0].stdout)["version"] == 4
    expected = contents(model)
    del expected["pytorch_model.bin"], expected["consolidated.safetensors"]
    assert contents(tmp_path / "new/copy") == expected
    tensors = load_file(tmp_path / "one.safetensors")
    assert len(tensors) == 4
    assert all(np.array_equal(tensors[n], t) for each in SHARDS.values() for n, t in each.items())


def test_reader_that_serves_outlasts_the_publisher(cluster, model, tmp_path):
    shard = model / next(iter(SHARDS))
    publisher = start(cluster, "publish", shard, "--as", "w", "--readers", 1)
    relay = start(cluster, "fetch", "w", tmp_path / "first.safetensors", "--serve")
    assert finish(publisher).returncode == 0
    assert relay.stdout.readline().startswith('fetched "w" version 0')

    screen, terminal = pty.openpty()
    late = start(cluster, "fetch", "w", f"{tmp_path}/late/", stderr=terminal)
    assert finish(late).returncode == 0
    assert "100%" in os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert contents(tmp_path / "late") == {shard.name: shard.read_bytes()}

    relay.send_signal(signal.SIGTERM)
    assert finish(relay).returncode == 0
    gone = finish(start(cluster, "fetch", "w", tmp_path / "gone.safetensors", "--version", 0))
    assert (gone.returncode, "that version is gone" in gone.stderr) == (1, True)
    assert not (tmp_path / "gone.safetensors").exists()


def test_folder_with_other_weights_is_left_as_it_was(cluster, model, tmp_path):
    start(cluster, "publish", model, "--as", "m")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/model.safetensors").write_text("old")
    result = finish(start(cluster, "fetch", "m", tmp_path / "old"))
    assert (result.returncode, '"model.safetensors"; move them' in result.stderr) == (1, True)
    assert contents(tmp_path / "old") == {"model.safetensors": b"old"}


def test_usual_weights_are_preferred_and_replace_links(cluster, model, tmp_path):
    save_file({"wte": np.ones(2)}, model / "model.safetensors")
    save_file({"wte": np.ones(2, np.float16)}, model / "model.fp16.safetensors")
    (model / "consolidated.safetensors").unlink()
    (tmp_path / "shared").write_text("another model's")
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/config.json").symlink_to(tmp_path / "shared")
    start(cluster, "publish", model, "--as", "m")
    assert finish(start(cluster, "fetch", "m", tmp_path / "copy")).returncode == 0
    names = "config.json", "empty.txt", "model.safetensors"
    assert contents(tmp_path / "copy") == {name: (model / name).read_bytes() for name in names}
    assert (tmp_path / "shared").read_text() == "another model's"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda model: (model / next(iter(SHARDS))).unlink(), "which is not in the folder"),
        (lambda model: (model / next(iter(SHARDS))).write_bytes(b"\x08"), "truncated"),
        (lambda model: (model / INDEX).write_text("[]"), "not JSON with a weight_map"),
        (lambda model: (model / INDEX).unlink(), 'the tensor "wte" is in'),
        (lambda model: [file.unlink() for file in model.glob("*.safetensors*")], "no .safetensors"),
    ],
)
def test_damaged_folder_is_refused_by_cause(commands, model, damage, words):
    damage(model)
    result = commands.run("publish", model, "--master", "127.0.0.1:1")
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr


def test_fetch_of_an_unknown_name_says_so_at_its_timeout(cluster, tmp_path):
    result = finish(start(cluster, "fetch", "typo", tmp_path / "m", "--timeout", 1))
    assert (result.returncode, "nothing has been published" in result.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []
