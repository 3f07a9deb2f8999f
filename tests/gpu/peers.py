"""Starts peer processes, and runs a test's roles in them."""

import marshal
import os
import secrets
import subprocess
import sys
from multiprocessing.connection import Pipe, wait

import pytest
import torch
from peer_process import ROLE_LIMIT

import tensorferry as ferry

START_LIMIT = 90
EXIT_LIMIT = 30
PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; import peer_process; peer_process.main()"
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
ALLOCATORS = {
    "default": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
}


def has_second_gpu():
    """Only one that can map the first counts, since the tests expect `cuda_ipc`."""
    return torch.cuda.device_count() > 1 and torch.cuda.can_device_access_peer(0, 1)


class Peer:
    """A process with PyTorch and a CUDA context. It starts in the background."""

    def __init__(self, gpu, variables):
        self._gpu = gpu
        inherited = {key: value for key, value in os.environ.items() if "ALLOC_CONF" not in key}
        self._variables = inherited | VARIABLES | variables
        self._start()

    def _start(self):
        self.pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-uc", PROGRAM, str(theirs.fileno()), str(self._gpu), *sys.path],
                env=self._variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._is_ready = self.is_killed = False

    def restart_if_killed(self):
        if self.is_killed:
            self._start()

    def wait_until_ready(self):
        if not self._is_ready:
            assert self.pipe.poll(START_LIMIT), "a peer did not start in time"
            self._is_ready = self.pipe.recv()

    def dismiss(self):
        self.pipe.close()

    def kill(self):
        self.is_killed = True
        self.pipe.close()
        self.process.kill()
        return self.process.wait(EXIT_LIMIT)


class Processes:
    """The peers of one file."""

    def __init__(self):
        self._peers = []

    def start(self, second=False, variables=None):
        self._peers.append(Peer(int(second and has_second_gpu()), variables or {}))
        return self._peers[-1]

    def start_pair(self, allocator="default"):
        return [self.start(second, ALLOCATORS[allocator]) for second in (False, True)]

    def stop(self):
        running = [peer for peer in self._peers if not peer.is_killed]
        for peer in running:
            peer.dismiss()
        try:
            codes = [peer.process.wait(EXIT_LIMIT) for peer in running]
        finally:
            for peer in running:
                peer.kill()
        assert not any(codes), f"the peers exited with {codes}"


def run(peers, *roles, transport="shm"):
    """Calls each role with a session, in its peer and all at once, and fails if any of them does.

    A role is a function, and its name is its worker's job: "sender/0". It may use its file's
    globals, and those variables of the test that can be pickled. Each run has new workers.
    """
    for peer in peers:
        peer.restart_if_killed()
    for peer in peers:
        peer.wait_until_ready()
    token = secrets.token_hex(16)
    jobs = [role.__name__ for role in roles]
    names = {}
    with ferry.Master("127.0.0.1:0", token=token) as master:
        for place, (peer, role) in enumerate(zip(peers, roles, strict=True)):
            names[peer] = f"{jobs[place]}/{jobs[:place].count(jobs[place])}"
            worker = {
                "name": names[peer],
                "master": master.address,
                "token": token,
                "transport": transport,
            }
            cells = [cell.cell_contents for cell in role.__closure__ or ()]
            peer.pipe.send((role.__module__, marshal.dumps(role.__code__), cells, worker))
        outcomes = _follow(names)
    # A role that skips ends the session, and so may fail the others.
    if reasons := [text for kind, text in outcomes if kind == "skipped"]:
        pytest.skip(reasons[0])
    if failures := [text for kind, text in outcomes if kind == "failed"]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert all(kind == "passed" for kind, _ in outcomes), "the roles do not meet equally often"


def _follow(names):
    """Answers the roles' calls of `meet` until all have ended. Gives their outcomes in order."""
    running = {peer.pipe: peer for peer in names}
    meeting, outcomes = [], []
    while running:
        ready = wait(list(running), ROLE_LIMIT + 5)
        for pipe in ready or list(running):
            peer = running[pipe]
            try:
                kind, text, is_usable = pipe.recv() if ready else ("failed", "it hangs", False)
            except (EOFError, ConnectionError):
                kind, text, is_usable = "failed", f"it exited with {peer.kill()}", False
            if kind == "meet":
                meeting.append(pipe)
                continue
            del running[pipe]
            outcomes.append((kind, f"{names[peer]}: {text}"))
            if not is_usable:
                if kind == "passed":
                    outcomes.append(("failed", f"{names[peer]}: its GPU no longer works"))
                peer.kill()
        if outcomes or len(meeting) == len(names):
            for pipe in meeting:
                if pipe in running:
                    pipe.send(not outcomes)
            meeting.clear()
    return outcomes
