"""Makes the bundle's wheel of a package folder that carry_libraries.py has filled.

Usage: pack_wheel.py PACKAGE OUTPUT_FOLDER    Run it beside pyproject.toml.

The wheel's files are not compressed, and OUTPUT_FOLDER/index gives the offset, size and name of
each, so that a host with neither Python nor unzip can take the command and the libraries out.
"""

import base64
import hashlib
import platform
import sys
import tempfile
import zipfile
from pathlib import Path

from scikit_build_core.build import prepare_metadata_for_build_wheel

TAG = f"cp312-abi3-linux_{platform.machine()}"
WHEEL = f"Wheel-Version: 1.0\nGenerator: tensorferry\nRoot-Is-Purelib: false\nTag: {TAG}\n"


def read_folder(folder: Path) -> dict[str, bytes]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder.parent)): path.read_bytes() for path in files}


def record_line(name: str, contents: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(contents).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(contents)}\n"


def main(package: Path, output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        info = prepare_metadata_for_build_wheel(scratch, {"wheel.cmake": "false"})
        files = read_folder(package) | read_folder(Path(scratch, info))
    files[f"{info}/WHEEL"] = WHEEL.encode()
    record = "".join(record_line(*file) for file in files.items()) + f"{info}/RECORD,,\n"
    files[f"{info}/RECORD"] = record.encode()

    path = output / f"{info.removesuffix('.dist-info')}-{TAG}.whl"
    with path.open("wb") as stream, zipfile.ZipFile(stream, "w") as wheel:
        index = []
        for name, contents in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if contents.startswith(b"\x7fELF") else 0o100644) << 16
            wheel.writestr(entry, contents)
            index.append(f"{stream.tell() - len(contents)} {len(contents)} {name}\n")
    (output / "index").write_text("".join(index))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
