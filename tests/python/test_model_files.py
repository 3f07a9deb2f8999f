"""Programs at one end, and the command's `publish` or `fetch` at the other."""

import json
import struct
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorferry as ferry

PAIRS = torch.arange(128, dtype=torch.uint8).reshape(8, 16)
FLOAT4 = PAIRS.view(torch.float4_e2m1fn_x2)


def is_float4(tensor, pairs=PAIRS):
    return tensor.dtype == FLOAT4.dtype and torch.equal(tensor.view(torch.uint8), pairs)


def header_of(content):
    return json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])


def one_tensor(dtype, shape, data):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"odd": entry}).encode()
    return struct.pack("<Q", len(header)) + header + data


class Command:
    def __init__(self, programs, master):
        self.programs, self.master = programs, master

    def start(self, *arguments):
        flags = "--master", self.master.address, "--session=test"
        return self.programs.launch(sys.executable, "-m", "tensorferry", *arguments, *flags)

    def publish(self, path):
        self.start("publish", path, "--as=m")

    def fetch(self, path, name="m"):
        """Returns its error, or nothing."""
        process = self.start("fetch", name, path)
        error = process.communicate(timeout=120)[1]
        assert process.returncode == bool(error)
        return error


@pytest.fixture
def command(master, programs):
    return Command(programs, master)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m").mkdir()
    return tmp_path / "m"


def test_float4_and_metadata_reach_programs_and_one_file(pair, command, folder, tmp_path):
    save_file({"q": FLOAT4}, folder / "a.safetensors", {"note": "é", "part": "1", "only": "a"})
    save_file({"scale": torch.ones(8)}, folder / "b.safetensors", {"note": "é", "part": "2"})
    (folder / "config.json").write_text('{"bits": 4}')
    metadata = {"note": "é", "only": "a", "a.safetensors:part": "1", "b.safetensors:part": "2"}
    command.publish(folder)

    fetched = pair.b.fetch("m")
    assert is_float4(fetched["q"])
    assert fetched.meta["metadata"] == metadata
    files = pair.b.fetch(fetched.meta["files"])
    assert bytes(files["config.json"].memoryview()) == b'{"bits": 4}'

    assert command.fetch(merged := tmp_path / "one.safetensors") == ""
    assert header_of(merged.read_bytes())["q"]["shape"] == [8, 32]
    assert is_float4(load_file(merged)["q"])
    assert safe_open(merged, "pt").metadata() == metadata


def test_large_metadata_is_in_the_headers(pair, command, folder, tmp_path):
    metadata = {"tags": "x" * 100_000}
    for name in "ab":
        save_file({name: torch.ones(1)}, folder / f"{name}.safetensors", metadata)
    command.publish(folder)
    meta = pair.b.fetch("m").meta
    assert meta["metadata"] is None
    header = pair.b.fetch(meta["files"])["a.safetensors/.header"]
    assert header_of(bytes(header.memoryview()))["__metadata__"] == metadata
    assert command.fetch(merged := tmp_path / "one.safetensors") == ""
    assert safe_open(merged, "pt").metadata() == metadata


def test_float4_of_a_program_is_stored_as_f4(pair, command, tmp_path):
    pair.a.publish("m", {"q": FLOAT4, "none": FLOAT4[:0]})
    assert command.fetch(path := tmp_path / "q.safetensors") == ""
    assert header_of(path.read_bytes())["none"]["shape"] == [0, 32]
    assert is_float4(load_file(path)["q"])
    pair.a.publish("scalar", {"q": FLOAT4[0, 0]})
    assert "F4 doubles the last dimension" in command.fetch(path, "scalar")


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [2, 4]), ("F4", [4, 3])])
def test_values_without_a_dtype_are_copied_but_not_rewritten(
    pair, command, folder, tmp_path, dtype, shape
):
    content = one_tensor(dtype, shape, b"123456")
    (folder / "a.safetensors").write_bytes(content)
    save_file({"scale": torch.ones(1)}, folder / "b.safetensors")
    command.publish(folder)
    fetched = pair.b.fetch("m")
    assert (sorted(fetched), bytes(fetched["odd:bytes"])) == (["odd:bytes", "scale"], b"123456")
    assert "cannot be rewritten" in command.fetch(tmp_path / "one.safetensors")
    assert not (tmp_path / "one.safetensors").exists()
    assert command.fetch(tmp_path / "copy") == ""
    assert (tmp_path / "copy/a.safetensors").read_bytes() == content


def test_transformers_loads_a_subfolder_of_the_copy(command, folder, tmp_path):
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    models = {name: GPT2Model(config) for name in ("encoder", "encoder_2")}
    for name, model in models.items():
        model.save_pretrained(folder / name, max_shard_size=2000)
    command.publish(folder)
    assert command.fetch(tmp_path / "copy") == ""
    for name, model in models.items():
        loaded = GPT2Model.from_pretrained(tmp_path / "copy", subfolder=name)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def publish_as_files(session, tensors, files):
    arrays = {name: np.frombuffer(content, np.uint8) for name, content in files.items()}
    session.publish("tensorferry-files-1", arrays, meta=b"folder")
    session.publish("m", tensors, meta={"files": "tensorferry-files-1"})


ONES = {"w": np.ones(2, np.float32)}
HEADER = safetensors.numpy.save(ONES)[:-8]


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "{}/x", "../x/", "../x/.header", ".git/config", "a//b", "a\0/b"]
)
def test_no_published_name_leads_out_of_the_folder(pair, command, tmp_path, name):
    empty = safetensors.numpy.save({})
    publish_as_files(pair.a, ONES, {"w.safetensors/.header": HEADER, name.format(tmp_path): empty})
    assert "not a plain path" in command.fetch(tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("tensors", "files", "words"),
    [
        ({"w": np.ones(2, np.int32)}, {}, 'does not fit the tensor "w"'),
        (ONES | {"new": np.ones(1)}, {}, 'no file\'s header has the tensor "new"'),
        (ONES, {"a": b"1", "a/b": b"2"}, "both a file and a folder"),
        (ONES, {"w.safetensors": b"1"}, "two files named"),
    ],
)
def test_files_that_contradict_the_tensors_or_each_other(
    pair, command, tmp_path, tensors, files, words
):
    publish_as_files(pair.a, tensors, {"w.safetensors/.header": HEADER} | files)
    assert words in command.fetch(tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def client(master):
    with (
        ferry.Worker("data/0", master.address, run_tasks=True),
        ferry.Client(master.address, timeout=60) as connected,
    ):
        yield connected


def test_float4_in_datasets_and_job_outputs(master, client, tmp_path):
    save_file({"q": FLOAT4, "label": torch.arange(8)}, tmp_path / "a.safetensors")
    client.create_dataset("raw", tmp_path / "a.safetensors", args={"batch": 5})
    client.wait_job(client.submit_job("raw", output=ferry.Output("cut", tmp_path / "out")))
    (stored,) = (tmp_path / "out").iterdir()
    assert is_float4(load_file(stored)["1/q"], PAIRS[5:])
    with ferry.Worker("trainer/0", master.address, timeout=60) as trainer:
        for dataset in "raw", "cut":
            first, last = trainer.consume(client.submit_job(dataset), kind="torch")
            assert is_float4(first["q"], PAIRS[:5])
            assert is_float4(last["q"], PAIRS[5:])


def test_errors_of_a_job_repeat_nothing_of_a_file(client, tmp_path):
    def tensors(header, data=b""):
        text = header.replace("'", '"').encode()
        return struct.pack("<Q", len(text)) + text + data

    def array(header, data=b""):
        return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data

    def entry(dtype="U8", shape=(1,), offsets=(0, 1)):
        return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": offsets})

    rest = "'fortran_order': False, 'shape'"
    causes = {
        "neither .safetensors nor .npy": b"SECRET, and no tensor",
        "truncated": struct.pack("<Q", 987654321) + b"{SECRET}",
        "not valid JSON": tensors("{SECRET}"),
        "a name twice": tensors("{'SECRET': 1, 'SECRET': 2}"),
        "not an object": tensors("{'SECRET': 1}"),
        "dtype is unknown": tensors(f"{{'SECRET': {entry('SECRET')}}}"),
        "does not fit": tensors(f"{{'SECRET': {entry(shape=[987654321])}}}"),
        "its shape is too large": tensors(f"{{'SECRET': {entry(shape=[987654321] * 3)}}}"),
        "overlap": tensors(f"{{'SECRET': {entry()}, 'b': {entry()}}}", b"1"),
        "a gap": tensors(f"{{'SECRET': {entry(offsets=[1, 2])}}}", b"12"),
        "is not text": tensors("{'__metadata__': {'SECRET': 1}}"),
        "is F6": tensors(f"{{'SECRET': {entry('F6_E3M2', [4], [0, 3])}}}", b"123"),
        "none of the elements": tensors(
            f"{{'__metadata__': {{'tensorferry.elements': '1'}}, 'SECRET': {entry()}}}", b"1"
        ),
        "not a Python literal": array("{SECRET}"),
        "unknown dtype": array(f"{{'descr': 'SECRET', {rest}: ()}}"),
        "'shape' is too large": array(f"{{'descr': 'f8', {rest}: {(987654321,) * 3}}}"),
        "bytes after its array": array(f"{{'descr': 'u1', {rest}: ()}}", b"1SECRET"),
    }
    paths = [tmp_path / f"{number}.npy" for number in range(len(causes))]
    for path, content in zip(paths, causes.values(), strict=True):
        path.write_bytes(content)
    client.create_dataset("bad", paths)
    job = client.submit_job("bad", output=ferry.Output("out", tmp_path / "out"), skip_failed=True)
    for cause, skip in zip(causes, client.wait_job(job).skipped_tasks, strict=True):
        assert cause in skip.error
        assert not any(word in skip.error for word in ("SECRET", "98765432")), skip.error
