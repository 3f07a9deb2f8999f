"""Tests of the installed package with PyTorch's own CUDA tensors, between real processes.

The files may run side by side on one GPU, each under a pytest of its own. A test defines a
function for each process, and gives them to `peers.run`. Starting a process takes seconds, so a
file's tests share theirs.
"""

import functools

import pytest


@functools.cache
def reason_to_skip():
    try:
        import torch
    except ImportError as error:
        return f"PyTorch cannot be imported: {error}"
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} finds no CUDA GPU"
    return None


class SkippedTests(pytest.Item):
    def runtest(self):
        pytest.skip(reason_to_skip())


class SkippedFile(pytest.File):
    """Stands for a file without importing it, which would need PyTorch."""

    def collect(self):
        yield SkippedTests.from_parent(self, name="all")


def pytest_pycollect_makemodule(module_path, parent):
    return SkippedFile.from_parent(parent, path=module_path) if reason_to_skip() else None


@pytest.fixture(scope="module")
def processes():
    from peers import Processes

    started = Processes()
    yield started
    started.stop()


@pytest.fixture(scope="module")
def pair(processes):
    return processes.start_pair()


@pytest.fixture(scope="module")
def partner(processes):
    """The other end for a `fresh` peer."""
    return processes.start(second=True)


@pytest.fixture(scope="module")
def unused_peers(request, processes):
    """One for each of the file's tests that needs one. They all start at once."""
    return [
        processes.start()
        for test in request.session.items
        if test.path == request.path
        and "fresh" in test.fixturenames
        and not any(mark.args[0] for mark in test.iter_markers("skipif"))
    ]


@pytest.fixture
def fresh(unused_peers):
    """A peer in which the library has never run."""
    peer = unused_peers.pop(0)
    yield peer
    peer.dismiss()


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param
