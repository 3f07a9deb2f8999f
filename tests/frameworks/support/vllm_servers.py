"""Real `vllm serve` processes, on the CPU."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import urllib.error
import urllib.request

from waiting import eventually

DEFAULTS = [
    "--served-model-name=m",
    "--host=127.0.0.1",
    "--dtype=float32",
    "--enforce-eager",
    "--skip-tokenizer-init",
    "--max-model-len=512",
    "--max-num-seqs=8",
    f"--kv-cache-memory-bytes={32 << 20}",
    "--block-size=32",
    "--enable-prompt-tokens-details",
    '--kernel-config={"enable_jit_warmup":false}',
    '--compilation-config={"custom_ops":["none"]}',
]
# The run has its own network, and the kernel gives out no port below 32768.
_ports = itertools.count(8300)


def unused_port():
    return next(_ports)


class Refused(Exception):
    """The server answered with an HTTP error."""


class Server:
    """It starts at once, so that several can start together; `wait_ready` waits for it."""

    def __init__(self, model, log, *arguments, env=None):
        self.port = unused_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = log
        self._command = ["vllm", "serve", str(model), f"--port={self.port}", *DEFAULTS, *arguments]
        self._env = os.environ | (env or {})
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_ready(self):
        def answers():
            assert self.process.poll() is None, self.log.read_text()[-4000:]
            with contextlib.suppress(OSError):
                return self.call("/health") == ""

        eventually(answers, 900)
        return self

    def send_signal(self, number):
        """To all of its processes."""
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            self.send_signal(signal.SIGKILL)
            self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)
            yield
        finally:
            self.send_signal(signal.SIGCONT)

    def call(self, path, body=None, timeout=300):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"content-type": "application/json"}
        )
        try:
            with urllib.request.urlopen(request, timeout=timeout) as answer:
                text = answer.read().decode()
                is_json = answer.headers.get_content_type() == "application/json"
        except urllib.error.HTTPError as error:
            raise Refused(f"{error.code}: {error.read().decode()}") from None
        return json.loads(text) if is_json else text

    def complete(self, prompt, count=8, timeout=300, **fields):
        """The whole answer to a greedy request."""
        body = {"model": "m", "prompt": prompt, "max_tokens": count, "temperature": 0}
        return self.call("/v1/completions", body | {"return_token_ids": True} | fields, timeout)

    def tokens(self, prompt, count=8, **fields):
        return self.complete(prompt, count, **fields)["choices"][0]["token_ids"]

    def metric(self, name):
        """The sum of its samples."""
        found = re.findall(rf"(?m)^{re.escape(name)}(?:{{.*}})? (\S+)$", self.call("/metrics"))
        assert found, f"there is no metric {name}"
        return sum(map(float, found))
