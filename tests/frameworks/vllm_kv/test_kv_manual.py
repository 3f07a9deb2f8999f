"""The lines of docs/vllm.md, as they are pasted, with the two hosts' addresses on loopback."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import urllib.request

import pytest
from doc_pages import blocks_of
from random_models import greedy_tokens, make_prompt, save_model
from vllm_servers import DEFAULTS
from waiting import eventually

pytestmark = pytest.mark.full

ROUTER = "http://127.0.0.1:30000"


def test_the_pages_lines(tmp_path):
    settings, *programs = blocks_of("vllm.md", "sh")
    assert len(programs) == 3
    model = save_model(tmp_path / "model")
    (tmp_path / "token").write_text(os.urandom(32).hex() + "\n")
    for_cpu = shlex.join(["model", *(each for each in DEFAULTS if "--host" not in each)])
    prompt = make_prompt(0)
    body = {"model": "m", "prompt": prompt, "max_tokens": 8, "temperature": 0}
    request = urllib.request.Request(
        f"{ROUTER}/v1/completions",
        json.dumps(body | {"return_token_ids": True}).encode(),
        {"content-type": "application/json"},
    )

    def answer():
        assert [process.poll() for process in processes] == [None] * 3
        with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=300) as got:
            return json.load(got)

    with contextlib.ExitStack() as stack:
        for address in "10.0.0.1/32", "10.0.0.2/32":
            subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
            stack.callback(subprocess.run, ["ip", "address", "del", address, "dev", "lo"])
        processes = []
        for program in programs:
            command = ["bash", "-ec", settings + program.replace("MODEL", for_cpu)]
            process = subprocess.Popen(command, cwd=tmp_path, start_new_session=True)
            processes.append(stack.enter_context(process))
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        assert eventually(answer, 900)["choices"][0]["token_ids"] == greedy_tokens(model, prompt)

        def reads():
            with urllib.request.urlopen("http://10.0.0.2:8200/metrics", timeout=300) as metrics:
                return re.search(
                    rb"(?m)^vllm:tensorferry_read_seconds_count.* 1.0$", metrics.read()
                )

        eventually(reads)
