"""Headers that other writers than `np.save` make, with NumPy as the judge of each."""

import string
import struct

import numpy as np
import pytest

import tensorferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore")  # NumPy warns of the older spellings.

# Importing ml_dtypes adds its names.
NAMES = [name for name, kind in np.sctypeDict.items() if kind.__module__ == "numpy"]
CODES = [*string.ascii_letters, "?", *NAMES]
CODES += [kind + size for kind in "abcfimuMSUV" for size in ("1", "2", "4", "8", "16", "32")]
DESCRIPTIONS = [
    *(order + code for order in ("", ">") for code in CODES),
    *("<d", "=i", "|f04", "M8[10ns]", "timedelta64[s]", "1f4", "()>f4", "3S", "3U", "f4,"),
    *("f4, >i2 ", "(2,3)f4,2S3,M8[s]", "2,3i2,b"),
    *(("S", 3), (">f4", ()), (">f4", (1, 1)), ("i4", [("a", "i2"), ("b", "i2")])),
    [("a", ("<f8", (2,)), (3,)), ["b", (("u1", 2), [3]), 4], ("", "V3"), ("c", "U", 2)],
    [(("title", "a"), [("b", [("c", "float16", 2)], (2, 2))])],
]
HEADERS = [
    *(repr({"descr": each, "fortran_order": False, "shape": (3,)}) for each in DESCRIPTIONS),
    '{"shape":(0x3,+1,0b1,1_0),"fortran_order":True,"descr":("\\x3e" r"i" u"\\62")}',
    "({'descr': 'f4', 'descr': '''<d''', # A note.\n 'fortran_order': (False), 'shape': (3L,),})",
]


def write(path, header, data):
    path.write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data)
    return path


def numpy_reads(path):
    try:
        return np.load(path)
    except ValueError:
        return None


@pytest.fixture
def arrays(tmp_path):
    """Files that NumPy loads, each with no byte to spare, and their arrays."""
    data = bytes(range(64)) * 8
    found = {}
    for number, header in enumerate(HEADERS):
        path = tmp_path / f"{number}.npy"
        if (array := numpy_reads(write(path, header, data))) is not None:
            found[write(path, header, data[: array.nbytes])] = array
        else:
            assert number < 2 * len(CODES), header
    return found


def test_whatever_numpy_loads_has_its_size_and_values(master, arrays, tmp_path):
    numbers = {path: array for path, array in arrays.items() if array.dtype.kind in "biufc"}
    others = [path for path, array in arrays.items() if path not in numbers and array.nbytes]
    # A job reads only numbers. Of the others, its errors show that it expects NumPy's size.
    cut = [path.with_suffix(".cut.npy") for path in others]
    for path, short in zip(others, cut, strict=True):
        short.write_bytes(path.read_bytes()[:-1])
    with (
        ferry.Worker("data/0", master.address, run_tasks=True),
        ferry.Worker("trainer/0", master.address, timeout=60) as trainer,
        ferry.Client(master.address, timeout=60) as client,
    ):
        client.create_dataset("numbers", list(numbers))
        got = [
            (each.dtype.str, each.shape, each.tobytes())
            for each in trainer.consume(client.submit_job("numbers"))
        ]
        native = [each.astype(each.dtype.newbyteorder("=")) for each in numbers.values()]
        expected = [(each.dtype.str, each.shape, each.tobytes()) for each in native]
        assert sorted(got) == sorted(expected)

        client.create_dataset("others", others + cut)
        job = client.submit_job("others", skip_failed=True)
        assert list(trainer.consume(job)) == []
        for path, skip in zip(others + cut, client.wait_job(job).skipped_tasks, strict=True):
            assert ("truncated" if path in cut else "not numbers") in skip.error, path.read_bytes()
