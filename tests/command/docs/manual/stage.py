"""What a scene runs its page's blocks with. Each is chosen by a piece of text that only it has."""

import contextlib
import io
import os
import shutil
import subprocess
import tempfile
import threading
import time
import types
from concurrent.futures import Future
from pathlib import Path

import numpy as np

import tensorferry as ferry

from .pages import ROOT, Page

PAGE = Page(Path(os.environ["MANUAL_PAGE"]))
PREFIX = Path(shutil.which("tensorferry")).parents[1]
"""The build or installed tree that is being tested."""
HOST = "10.0.0.1"
"""This host's address, besides loopback."""
SKIPPED = 77
ABSEIL = "absl_status", "absl_statusor", "absl_time", "absl_inlined_vector"

taken = set()
_alive = []


def block(piece):
    """The scene that takes a block must run it."""
    found = [each for each in PAGE.runnable if piece in each.text]
    assert len(found) == 1, f"{len(found)} unmarked blocks of {PAGE} have {piece!r}"
    taken.add(found[0])
    return found[0]


def skip(reason):
    print(reason)
    raise SystemExit(SKIPPED)


def eventually(condition):
    """The test's own timeout bounds this."""
    while not (result := condition()):
        time.sleep(0.01)
    return result


def meanwhile(function, *arguments, **keywords):
    """Calls it on a thread of its own, and returns a future."""
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)
            raise

    threading.Thread(target=call, daemon=True).start()
    return future


# Python.


def python(piece, /, **names):
    """Runs a block with `ferry`, `np` and these names. Returns all its names, and `printed`."""
    chosen, output = block(piece), io.StringIO()
    names = {"ferry": ferry, "np": np, "print": lambda *words: print(*words, file=output)} | names
    exec(compile("\n" * (chosen.line - 1) + chosen.text, chosen.path, "exec"), names)
    _alive.append(names)
    return types.SimpleNamespace(**names, printed=output.getvalue())


def master(listen="127.0.0.1:7420", **options):
    _alive.append(ferry.Master(listen, heartbeat_misses=100, **options))
    return _alive[-1]


def worker(name, master="127.0.0.1", **options):
    _alive.append(ferry.Worker(name, master, **options))
    return _alive[-1]


def sessions(*names, **options):
    """Of new workers, once each knows all the others."""
    joined = [worker(name, **options).join("demo") for name in names]
    eventually(lambda: all(len(each.members()) >= len(names) for each in joined))
    _alive.append(joined)
    return joined


def model(**arrays):
    """A module whose buffers are those arrays' memory."""
    import torch

    module = torch.nn.Module()
    for name, array in arrays.items():
        module.register_buffer(name, torch.from_numpy(array))
    return module


# Commands.


class Process:
    """Its output goes to a file, since what it leaves running would keep a pipe open."""

    def __init__(self, command, env):
        self._file = Path(tempfile.mkstemp(suffix=".log")[1])
        with self._file.open("a") as file:
            self.popen = subprocess.Popen(
                command, env=os.environ | env, stdout=file, stderr=subprocess.STDOUT
            )

    @property
    def output(self):
        return self._file.read_text()

    def expect(self, text):
        eventually(lambda: text in self.output or self.popen.poll() is not None)
        assert text in self.output, self.output
        return self

    def finish(self, statuses=(0,)):
        assert self.popen.wait() in statuses, f"{self.popen.args}\n{self.output}"
        return self.output


def command(*words, **env):
    return Process(list(map(str, words)), env)


def start(piece, **env):
    """Starts a shell block, which ends at its first failure."""
    return command("bash", "-euo", "pipefail", "-c", block(piece).text, **env)


def shell(piece, **env):
    return start(piece, **env).finish()


# C++.


def compile_cpp(source, output, *flags):
    headers = PREFIX / "include" if (PREFIX / "include").exists() else ROOT / "include"
    abseil = command("pkg-config", "--cflags", "--libs", *ABSEIL).finish().split()
    compiler = os.environ.get("CXX", "c++")
    options = "-std=c++20", "-Werror=unused-result", f"-I{headers}", f"-I{Path(__file__).parent}"
    command(compiler, *options, source, "-o", output, *flags, *abseil).finish()
    return Path(output).absolute()


def cpp(piece, before="", after=""):
    """Builds a block as the middle of a function that returns a status: see cluster.h."""
    chosen = block(piece)
    source = Path(f"line{chosen.line}.cc")
    source.write_text(
        f'#include "cluster.h"\nabsl::Status Scene(Cluster& cluster) {{\n{before}\n'
        f'#line {chosen.line} "{chosen.path}"\n{chosen.text}#line 1 "after"\n{after}\n'
        "return absl::OkStatus();\n}\n"
        "int main() { Cluster cluster; Must(Scene(cluster)); }\n"
    )
    library = PREFIX / "lib"
    flags = f"-L{library}", f"-Wl,-rpath,{library}", "-ltensorferry"
    return compile_cpp(source, source.stem, *flags)


def close():
    for each in reversed(_alive):
        with contextlib.suppress(AttributeError):
            each.close()
