"""`send` and `recv`, with files that NumPy and the safetensors library write and read."""

import json
import os
import pty
import resource
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors
from conftest import eventually, finish
from safetensors.numpy import save_file


def safetensors_bytes(header, data=b"", padding=0):
    text = (header if isinstance(header, str) else json.dumps(header)).encode() + b" " * padding
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def npy_bytes(header, data=b"", version=1):
    return (
        b"\x93NUMPY" + bytes([version, 0]) + struct.pack("<H", len(header)) + header.encode() + data
    )


def gib_tensor(index):
    return np.arange(index << 24, (index + 1) << 24, dtype=np.uint32).reshape(4096, 4096)


@pytest.fixture(scope="module")
def gib_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "model.safetensors"
    save_file({f"layer.{i}": gib_tensor(i) for i in range(16)}, path, metadata={"format": "pt"})
    yield path
    path.unlink()


@pytest.fixture
def small_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "x.npy"
    np.save(path, np.arange(1 << 20))
    return path


@pytest.mark.parametrize(("asked", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_a_gib_crosses_and_reads_back(cluster, gib_file, tmp_path, asked, used):
    copy = tmp_path / "copy.safetensors"
    report = cluster.copy(gib_file, copy, "--transport", asked)
    assert (report["transport"], report["tensors"]) == (used, 16)
    with safetensors.safe_open(copy, "np") as file:
        assert file.metadata() == {"format": "pt"}
        assert len(file.keys()) == 16
        assert all(np.array_equal(file.get_tensor(f"layer.{i}"), gib_tensor(i)) for i in range(16))
    copy.unlink()


MATRIX = np.arange(12).reshape(3, 4)
ARRAYS = {
    "fortran": np.asfortranarray(MATRIX.astype("f4")),
    "big-endian": MATRIX.astype(">c16"),
    "scalar": np.array(3.5, "f2"),
    "empty": np.zeros((2, 0, 3), "i1"),
    "bool": MATRIX % 2 == 0,
    "longdouble": MATRIX.astype(np.longdouble),
    "text": np.array(["a", "naïve"]),
    "time": np.array(["2020-01-01"], "M8[ns]"),
    "nested sub-arrays": np.ones(2, [("a", ("<f8", (2,)), (3,))]),
    "titles": np.ones(2, [((-1.5, "a"), "u1"), ((b"\xff", "b\\"), "f4")]),
    "records": np.ones(3, np.dtype([("a", "u1"), ("it's", [("c", ">f8", (2, 2))])], align=True)),
}


@pytest.mark.parametrize(
    ("array", "version"),
    [
        *(pytest.param(array, 1, id=name) for name, array in ARRAYS.items()),
        pytest.param(MATRIX, 2, id="version 2"),
        pytest.param(np.ones(2, [("重み", "f4")]), 3, id="version 3"),
    ],
)
def test_npy_arrives_as_written(cluster, tmp_path, array, version):
    source, copy = tmp_path / "in.npy", tmp_path / "out.npy"
    with source.open("wb") as file:
        np.lib.format.write_array(file, array, (version, 0))
    cluster.copy(source, copy)
    assert copy.read_bytes() == source.read_bytes()
    assert np.array_equal(np.load(copy), array)


def test_npy_with_several_arrays_arrives_whole(cluster, tmp_path):
    with (tmp_path / "in.npy").open("wb") as file:
        np.save(file, MATRIX)
        np.save(file, MATRIX.T)
    cluster.copy(tmp_path / "in.npy", tmp_path / "out.npy")
    with (tmp_path / "out.npy").open("rb") as file:
        assert [np.load(file).shape, np.load(file).shape] == [(3, 4), (4, 3)]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(safetensors.numpy.save({}), id="no tensors"),
        pytest.param(
            safetensors.numpy.save(
                {
                    "empty": np.zeros((0, 3), "f4"),
                    "scalar": np.array(1, "i8"),
                    'a "b"\n/é': MATRIX > 3,
                },
                metadata={"note": "naïve\n"},
            ),
            id="odd tensors",
        ),
        pytest.param(
            safetensors_bytes(
                {"z": entry("F8_E4M3", [3], 4, 7), "a": entry("BF16", [2], 0, 4)},
                b"1234567",
                padding=1001,
            ),
            id="padded",
        ),
    ],
)
def test_safetensors_arrives_as_written(cluster, tmp_path, content):
    source, copy = tmp_path / "in put.SafeTensors", tmp_path / "new folder/no extension"
    source.write_bytes(content)
    assert cluster.copy(source, copy)["tensors"] == len(safetensors.deserialize(content))
    assert copy.read_bytes() == content


F4 = "{'descr': '<f4', 'fortran_order': False, 'shape': (2,)}"
ONE = json.dumps(entry("U8", [1], 0, 1))
DAMAGED = {
    "is empty": b"",
    "cannot hold a header": b"\x93NUM",
    "header ends at byte": safetensors_bytes({"a": entry("U8", [1], 0, 1)})[:20],
    "tensors end at byte": safetensors_bytes({"a": entry("F32", [2], 0, 8)}, b"1234"),
    "3 bytes after its last tensor": safetensors_bytes({"a": entry("U8", [1], 0, 1)}, b"1234"),
    "truncated": npy_bytes(F4, bytes(7)),
    "not valid JSON": safetensors_bytes('{"a": '),
    'has "a" twice': safetensors_bytes(f'{{"a": {ONE}, "a": {ONE}}}', b"1"),
    "takes 8 bytes, but its data_offsets span 4": safetensors_bytes(
        {"a": entry("F32", [2], 0, 4)}, b"1234"
    ),
    "overlap": safetensors_bytes(
        {"a": entry("U8", [2], 0, 2), "b": entry("U8", [2], 1, 3)}, b"123"
    ),
    "gap of 1 bytes": safetensors_bytes({"a": entry("U8", [1], 1, 2)}, b"12"),
    '"F7" is unknown': safetensors_bytes({"a": entry("F7", [1], 0, 1)}, b"1"),
    "its shape": safetensors_bytes({"a": entry("U8", [-1], 0, 1)}, b"1"),
    "too large": safetensors_bytes({"a": entry("U8", [1 << 32, 1 << 32], 0, 0)}),
    "is not text": safetensors_bytes({"__metadata__": {"step": 1}}),
    "version 4": npy_bytes(F4, bytes(8), version=4),
    "pickled": npy_bytes(F4.replace("<f4", "|O"), bytes(16)),
    "'shape' is missing": npy_bytes(F4.replace("shape", "size"), bytes(8)),
    "header is malformed": npy_bytes(F4[:-3], bytes(8)),
    "zip archive": b"PK\x03\x04" + bytes(30),
    "Git LFS": b"version https://git-lfs.example/spec/v1\n",
    "neither .safetensors nor .npy": b"a,b,c\n1,2,3\n",
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damaged_file_is_refused_with_its_cause(cluster, tmp_path, cause):
    (tmp_path / "f").write_bytes(DAMAGED[cause])
    result = finish(cluster.send("f", cwd=tmp_path))
    assert result.returncode == 1
    assert cause in result.stderr
    assert "a,b,c" not in result.stderr


def test_paths_that_cannot_work_fail_before_anything_waits(cluster, tmp_path):
    for process, cause in [
        (cluster.send(tmp_path / "absent.npy"), "No such file"),
        (cluster.send(tmp_path), "a folder"),
        (cluster.recv(tmp_path), "a folder"),
    ]:
        result = finish(process)
        assert (result.returncode, cause in result.stderr) == (1, True), result


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("x.safetensors", {}, "does not convert"),
        ("x.npy", {"preexec_fn": limit_file_size}, "File too large"),
    ],
)
def test_both_ends_learn_why_the_receiver_refused(
    cluster, small_file, tmp_path, name, options, cause
):
    (tmp_path / name).write_text("old")
    for end in cluster.send(small_file), cluster.recv(tmp_path / name, **options):
        result = finish(end)
        assert (result.returncode, cause in result.stderr) == (1, True), result
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


def test_absent_peer_is_named(cluster, tmp_path):
    result = finish(cluster.recv(tmp_path / "x.npy", "--timeout=3", "--json"))
    assert result.returncode == 1
    assert "/job:a/replica:0/task:0 has not joined" in json.loads(result.stdout)["error"]
    assert list(tmp_path.iterdir()) == []


def bytes_written(process):
    return int(Path(f"/proc/{process.pid}/io").read_text().split()[3])


@pytest.mark.parametrize(
    ("victim", "how"),
    [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGINT), (0, signal.SIGSTOP)],
)
def test_interrupted_transfer_leaves_no_file_and_can_be_run_again(
    cluster, small_file, tmp_path, victim, how
):
    endless = small_file.with_name("endless.npy")
    np.lib.format.open_memmap(endless, "w+", "u1", (8 << 30,))  # Sparse.
    ends = cluster.send(endless), cluster.recv(tmp_path / "x.npy")
    eventually(lambda: bytes_written(ends[1]) > 16 << 20)
    ends[victim].send_signal(how)
    survivor = finish(ends[1 - victim])
    assert survivor.returncode == 1
    assert f"/job:{'ab'[victim]}/" in survivor.stderr
    ends[victim].kill()
    finish(ends[victim])
    endless.unlink()
    assert list(tmp_path.iterdir()) == []

    cluster.copy(small_file, tmp_path / "x.npy")
    assert (tmp_path / "x.npy").read_bytes() == small_file.read_bytes()


def test_file_that_changes_while_it_is_sent(cluster, small_file, tmp_path):
    sender = cluster.send(small_file)
    eventually(lambda: cluster.status()["sessions"])
    os.truncate(small_file, 1 << 20)
    for result in finish(cluster.recv(tmp_path / "x.npy")), finish(sender):
        assert (result.returncode, "changed while" in result.stderr) == (1, True), result
    assert list(tmp_path.iterdir()) == []


def test_replacing_follows_a_link_and_keeps_the_permissions(cluster, small_file, tmp_path):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    cluster.copy(small_file, tmp_path / "link.npy")
    assert (tmp_path / "real.npy").read_bytes() == small_file.read_bytes()
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600


def test_progress_bar_shows_only_on_a_terminal(cluster, small_file, tmp_path):
    screen, terminal = pty.openpty()
    sender = cluster.send(small_file, stderr=terminal)
    received = finish(cluster.recv(tmp_path / "x.npy"))
    assert finish(sender).returncode == 0
    assert "#] 100%" in os.read(screen, 1 << 16).decode()
    assert received.stderr == ""
    assert "1 tensor, 8.0 MiB" in received.stdout
    os.close(screen)
    os.close(terminal)
