"""Fills a wheel's package folder with the module, the command and the libraries that they need.

Usage: carry_libraries.py PATCHELF MODULE COMMAND FOLDER [--strip=STRIP]

With STRIP, the copies lose their debugging information but keep their symbols.
"""

import argparse
import re
import shutil
import struct
import subprocess
from pathlib import Path

# These must be the host's: they belong to its C and C++ runtime, its RDMA cards or its GPU driver.
OF_THE_HOST = re.compile(
    r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|"
    r"ibverbs|rdmacm|mlx5|nl-.*|cuda|nvidia-ml))\.so"
)
# UCX keeps its names, so that LD_LIBRARY_PATH can choose a cluster's own, and so that one which is
# already loaded is shared. The rest are renamed, lest other packages get them instead of theirs.
KEEPS_ITS_NAME = re.compile(r"libuc[mpst][._]|libcudart")
OF_THE_RUNTIME = re.compile(rb"_Z(GV)?Z?NK?St")  # A mangled name in the namespace std.


def needed_by(file: Path) -> dict[str, Path]:
    listing = subprocess.check_output(["ldd", file], text=True)
    found = re.findall(r"^\s*(\S+) => (/.*) \(0x", listing, re.MULTILINE)
    return {name: Path(path) for name, path in found if not OF_THE_HOST.match(name)}


def carried_name(name: str) -> str:
    return name if KEEPS_ITS_NAME.match(name) else name.replace(".so", "-ferry.so", 1)


def unshare_statics(file: Path) -> None:
    """Makes the unique symbols of a 64-bit library weak, except the C++ runtime's.

    The loader binds each unique symbol once for the whole process, whichever library asks. Our gRPC
    would thus share singletons with another version, such as the one in NIXL's wheel, and crash.
    """
    dynamic_symbols, unique, weak = 11, 10, 2
    data = bytearray(file.read_bytes())
    table, entry_size, count = struct.unpack_from("<Q10xHH", data, 0x28)
    sections = [
        struct.unpack_from("<4xI16xQQI", data, table + i * entry_size) for i in range(count)
    ]
    for kind, start, size, names in sections:
        for symbol in range(start, start + size, 24) if kind == dynamic_symbols else ():
            name, info = struct.unpack_from("<IB", data, symbol)
            if info >> 4 == unique and not OF_THE_RUNTIME.match(data, sections[names][1] + name):
                data[symbol + 4] = weak << 4 | info & 15
    file.write_bytes(data)


def forget_installation(library: Path, modules: Path) -> None:
    """Keeps UCX from also loading modules from where it was installed, which may be any version."""
    folder = bytes(modules.resolve()) + b"\0"
    nowhere = b"/dev/null\0"
    library.write_bytes(library.read_bytes().replace(folder, nowhere + folder[len(nowhere) :]))


def main(patchelf: str, module: Path, command: Path, package: Path, strip: str | None) -> None:
    libraries = needed_by(module) | needed_by(command)
    files = {package / module.name: module, package / "bin" / command.name: command}
    plug_ins = libraries["libucp.so.0"].parent / "ucx"
    for plug_in in plug_ins.glob("*.so.0"):
        if re.fullmatch(r"libuc[mt]_(ib|ib_mlx5|cuda|cma|rdmacm)\.so\.0", plug_in.name):
            files[package / "lib/ucx" / plug_in.name] = plug_in
            libraries |= {
                n: p for n, p in needed_by(plug_in).items() if "/ucx/" not in str(p.resolve())
            }
    files |= {package / "lib" / carried_name(name): path for name, path in libraries.items()}

    renames = [
        word for name in libraries for word in ("--replace-needed", name, carried_name(name))
    ]
    # By name, the other modules could get that of another UCX, such as NIXL's.
    renames += ["--replace-needed", "libuct_ib.so.0", "$ORIGIN/libuct_ib.so.0"]
    for target, source in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        target.chmod(0o755)
        if strip:
            subprocess.run([strip, "--strip-debug", target], check=True)
        unshare_statics(target)
        up = "../" * len(target.parent.relative_to(package).parts)
        edits = [renames, ["--set-rpath", f"$ORIGIN:$ORIGIN/{up}lib"]]
        if target.parent == package / "lib":
            edits.append(["--set-soname", target.name])
        for edit in edits:
            subprocess.run([patchelf, *edit, target], check=True)
    forget_installation(package / "lib/libucs.so.0", plug_ins)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("patchelf")
    for path in "module", "command", "package":
        parser.add_argument(path, type=Path)
    parser.add_argument("--strip")
    main(**vars(parser.parse_args()))
