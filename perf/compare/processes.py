"""Starting the programs that are measured."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import Unavailable


@contextmanager
def running(
    command: Sequence[str], env: dict[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Runs it for the length of a `with` block. Its input and output are pipes by default."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
    with subprocess.Popen(command, env=env, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def first_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    return process.stdout.readline().strip()


def answer_calls(role: object) -> None:
    """In a started program: each line of input calls a method, and each of output is its result."""
    # Gloo prints, so all else goes to standard error.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(role, method)(*arguments)), file=answers, flush=True)


def require(program: str) -> str:
    if shutil.which(program) is None:
        raise Unavailable(f"{program} is not installed")
    return program


def await_condition(holds: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + 10
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(failure)
        time.sleep(0.002)


def await_listener(server: subprocess.Popen[str], port: int) -> None:
    deadline = time.monotonic() + 10
    while f":{port:04X} 00000000:0000 0A" not in Path(f"/proc/{server.pid}/net/tcp").read_text():
        if time.monotonic() > deadline or server.poll() is not None:
            raise Unavailable("its server did not start listening")
        time.sleep(0.01)


def output_of_baseline(command: Sequence[str], env: dict[str, str] | None = None) -> str:
    try:
        return subprocess.check_output(command, env=env, text=True, timeout=120)
    except subprocess.SubprocessError as error:
        raise Unavailable(str(error)) from error
