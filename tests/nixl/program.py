"""Moves bytes with Tensorferry and with NIXL in one process, and prints our path.

Usage: program.py nixl|tensorferry TRANSPORT    The first names the library that starts first.
"""

import ctypes
import itertools
import mmap
import os
import re
import sys
from pathlib import Path

SIZE = 256 << 10
MAP_FIXED, MAP_FIXED_NOREPLACE, MREMAP_MAYMOVE, MREMAP_FIXED = 0x10, 0x100000, 1, 2
# The kernel places no mapping here, so no other thread takes a range that is unmapped for a moment.
FAR_AWAY = 1 << 40
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
values = itertools.count(1)


def call(function: str, *arguments: int) -> int:
    result: int = getattr(libc, function)(*map(ctypes.c_long, arguments))
    assert result not in (-1, 2**64 - 1), function
    return result


def map_pages(address: int = 0, placing: int = 0) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | placing
    return call("mmap", address, SIZE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)


# Each puts other pages at an address, which a registration cache must notice.
RENEWALS = {
    "munmap": lambda at: (call("munmap", at, SIZE), map_pages(at, MAP_FIXED_NOREPLACE)),
    "mmap": lambda at: map_pages(at, MAP_FIXED),
    "madvise": lambda at: call("madvise", at, SIZE, mmap.MADV_DONTNEED),
    "mremap": lambda at: call("mremap", map_pages(), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, at),
}


def view(address: int) -> memoryview:
    return memoryview((ctypes.c_char * SIZE).from_address(address)).cast("B")


class Tensorferry:
    def __init__(self, transport: str) -> None:
        import tensorferry as ferry

        self.master = ferry.Master("127.0.0.1:0")
        self.workers = [
            ferry.Worker(name, self.master.address, transport=transport) for name in ("a/0", "b/0")
        ]
        self.a, self.b = (worker.join("s") for worker in self.workers)
        self.registered = map_pages()
        self.registration = self.workers[0].register(view(self.registered))

    def move(self, source: int, target: int) -> None:
        sent = self.a.isend("x", view(source), to="b/0")
        self.b.recv("x", source="a/0", out=view(target))
        sent.wait()


class Nixl:
    def __init__(self) -> None:
        import nixl_cu12 as nixl

        config = nixl.nixl_agent_config(enable_prog_thread=False)
        self.a, self.b = (nixl.nixl_agent(name, config) for name in "ab")

    def move(self, source: int, target: int) -> None:
        a, b = self.a, self.b
        theirs = a.register_memory([(source, SIZE, 0, "")], "DRAM")
        ours = b.register_memory([(target, SIZE, 0, "")], "DRAM")
        b.add_remote_agent(a.get_agent_metadata())
        request = b.initialize_xfer("READ", ours.trim(), theirs.trim(), "a")
        state = b.transfer(request)
        while state == "PROC":
            a.get_new_notifs()
            state = b.check_xfer_state(request)
        assert state == "DONE"
        request.release()
        b.remove_remote_agent("a")
        a.deregister_memory(theirs)
        b.deregister_memory(ours)


Library = Tensorferry | Nixl


def check(library: Library, source: int, target: int, when: str) -> None:
    expected = bytes([next(values)]) * SIZE
    view(source)[:] = expected
    library.move(source, target)
    assert view(target) == expected, f"{type(library).__name__} moved wrong bytes {when}"


def pinned() -> int:
    return int(re.findall(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def check_caches(library: Library) -> None:
    check(library, map_pages(), map_pages(), "at first")  # Connecting pins memory too.
    before = pinned()
    check(library, map_pages(), map_pages(), "in new memory")
    assert pinned() >= before + SIZE, f"{type(library).__name__} keeps no registrations"


def main(first: str, transport: str) -> None:
    starts = [lambda: Tensorferry(transport), Nixl]
    if first == "nixl":
        starts.reverse()
        del RENEWALS["mremap"]  # Our hooks are then the ones in use, and UCX 1.13's breaks it.
    buffers = tuple(map_pages(at, MAP_FIXED_NOREPLACE) for at in (FAR_AWAY, FAR_AWAY + SIZE))
    libraries = [starts[0]()]
    check(libraries[0], *buffers, "alone")
    libraries.append(starts[1]())
    (ours,) = (library for library in libraries if isinstance(library, Tensorferry))
    for name, renew in RENEWALS.items():
        for buffer in buffers:
            renew(buffer)
        for library in libraries:
            check(library, *buffers, f"after {name}")
    check(ours, ours.registered, buffers[1], "from registered memory")
    if transport == "rdma":
        for library in *libraries, starts[0]():  # The last starts without hooks of its own.
            check_caches(library)
    path = ours.a.path_to("b/0")
    print(f"over {path.transport}: {path.fallback_reason}", flush=True)
    os._exit(0)  # On a host with libibverbs, NIXL's own exit can crash.


if __name__ == "__main__":
    main(*sys.argv[1:])
