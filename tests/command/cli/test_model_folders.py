"""`publish` and `fetch` of folders that have subfolders."""

import json
import resource

import numpy as np
import pytest
from conftest import finish
from safetensors.numpy import load_file, save

WEIGHTS = "diffusion_pytorch_model"


def weights(value, name="conv.weight"):
    return save({name: np.full(3, value, np.float32)})


def index(shard, name="conv.weight"):
    return json.dumps({"weight_map": {name: shard}}).encode()


PIPELINE = {
    "model_index.json": b"{}",
    "base.safetensors": weights(8),
    "refiner.safetensors": weights(9),
    "scheduler/scheduler_config.json": b"{}",
    f"unet/{WEIGHTS}.safetensors.index.json": index(f"{WEIGHTS}-00001-of-00001.safetensors"),
    f"unet/{WEIGHTS}-00001-of-00001.safetensors": weights(1),
    f"unet/{WEIGHTS}.safetensors.index.fp16.json": index("never downloaded.safetensors"),
    f"vae/{WEIGHTS}.safetensors": weights(2),
    f"vae/{WEIGHTS}.fp16.safetensors": weights(3),
    "text encoder/模型/model.safetensors": weights(4),
    "original/model.safetensors.index.json": index("never downloaded.safetensors"),
}
EMBEDDER = {
    "modules.json": b"[]",
    "model.safetensors.index.json": index("model-00001-of-00001.safetensors"),
    "model-00001-of-00001.safetensors": weights(1),
    "model-value-head.safetensors": weights(2),
    "sparse_linear.pt": b"a head that has no other copy",
    "1_Pooling/config.json": b"{}",
    "2_Dense/pytorch_model.bin": b"the only weights of this layer",
    "3_Normalize": None,
}


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).mkdir() if content is None else (folder / name).write_bytes(content)
    return folder


def tree(folder):
    """Files with their bytes, and empty folders. Links would be left out."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
        if not path.is_symlink() and (path.is_file() or not any(path.iterdir()))
    }


@pytest.fixture
def copy(cluster):
    def run(source, destination, **options):
        master = "--master", cluster.address
        publisher = cluster.commands.start("publish", source, "--as=m", "--readers=1", *master)
        assert publisher.stdout.readline().startswith("published"), finish(publisher)
        result = cluster.commands.run("fetch", "m", destination, *master, **options)
        assert finish(publisher).returncode == 0
        return result

    return run


@pytest.mark.parametrize("files", [PIPELINE, EMBEDDER], ids=["pipeline", "embedder"])
def test_tree_arrives_as_it_is(copy, tmp_path, files):
    source = make(tmp_path / "m", files | {".git/HEAD": b"hidden", ".cache/a/b.lock": b""})
    result = copy(source, tmp_path / "copy")
    assert (result.returncode, result.stderr) == (0, "")
    assert tree(tmp_path / "copy") == files


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": weights(1), "model-ema.safetensors": weights(2)},
        {"model.safetensors": weights(1), "ema.safetensors.index.json": index("gone.safetensors")},
        {
            "model.safetensors.index.json": index("a.safetensors"),
            "a.safetensors": weights(1),
            "ema.safetensors.index.json": index("b.safetensors"),
            "b.safetensors": weights(2),
        },
    ],
    ids=["variant", "stray index", "second index"],
)
def test_usual_weights_win_over_another_set(copy, tmp_path, files):
    result = copy(make(tmp_path / "m", files), tmp_path / "one.safetensors")
    assert result.returncode == 0, result.stderr
    assert load_file(tmp_path / "one.safetensors")["conv.weight"].tolist() == [1, 1, 1]


def test_links_of_a_cache_arrive_as_files(copy, tmp_path):
    snapshot = tmp_path / "snapshots/abc"
    for number, (name, content) in enumerate(PIPELINE.items()):
        make(tmp_path / "blobs", {str(number): content})
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to("../" * (name.count("/") + 2) + f"blobs/{number}")
    (snapshot / "tokenizer").symlink_to(make(tmp_path / "shared", {"vocab.txt": b"a"}))
    assert copy(snapshot, tmp_path / "copy").returncode == 0
    assert tree(tmp_path / "copy") == PIPELINE | {"tokenizer/vocab.txt": b"a"}


def test_tensors_are_named_after_their_subfolders(copy, tmp_path):
    assert copy(make(tmp_path / "m", PIPELINE), tmp_path / "all.safetensors").returncode == 0
    assert {name: each[0] for name, each in load_file(tmp_path / "all.safetensors").items()} == {
        "base.safetensors/conv.weight": 8,
        "refiner.safetensors/conv.weight": 9,
        "unet/conv.weight": 1,
        "vae/conv.weight": 2,
        "text encoder/模型/conv.weight": 4,
    }


def test_more_files_than_descriptors(copy, tmp_path):
    files = {f"samples/{i}.txt": b"%d" % i for i in range(400)} | {"model.safetensors": weights(1)}
    result = copy(
        make(tmp_path / "m", files),
        tmp_path / "copy",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300)),
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert tree(tmp_path / "copy") == files


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda copy: (copy / "vae").symlink_to("../elsewhere"), '"vae", but here that is a link'),
        (lambda copy: (copy / "vae").touch(), '"vae", but here that is a file'),
        (lambda copy: make(copy, {"vae/old.safetensors": b""}), '"vae/old.safetensors"; move'),
    ],
)
def test_destination_that_is_in_the_way_stays_as_it_was(copy, tmp_path, prepare, words):
    make(tmp_path, {"copy/model_index.json": b"old", "elsewhere": None})
    prepare(tmp_path / "copy")
    source = make(tmp_path / "m", PIPELINE)
    before = tree(tmp_path)
    result = copy(source, tmp_path / "copy")
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda m: (m / "vae/up").symlink_to(".."), '"vae/up/" leads to a folder that it is in'),
        (lambda m: (m / "vae/config.json").symlink_to("absent"), 'cannot read "vae/config.json"'),
        (lambda m: make(m, {"a/model.safetensors": b"version https://git-lfs"}), "Git LFS"),
        (lambda m: make(m, {"a/model.safetensors.index.json": b"{private"}), "JSON at byte 2\n"),
        (
            lambda m: make(
                m, {"a/x.safetensors": weights(1, "b/w"), "a/b/x.safetensors": weights(1, "w")}
            ),
            'would both be named "a/b/w"',
        ),
    ],
)
def test_damaged_tree_is_refused_by_cause(commands, tmp_path, damage, words):
    damage(make(tmp_path, PIPELINE))
    result = commands.run("publish", tmp_path, "--master", "127.0.0.1:1")
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr


def test_folder_beyond_the_memory_is_refused_before_it_is_read(commands, tmp_path):
    with (make(tmp_path, PIPELINE) / "vae/data").open("wb") as file:
        file.truncate(8 << 40)  # Sparse.
    result = commands.run("publish", tmp_path, "--master", "127.0.0.1:1")
    assert (result.returncode, "does not fit this host's" in result.stderr) == (1, True)
