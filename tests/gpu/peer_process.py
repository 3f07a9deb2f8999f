"""A peer's side of `peers.run`, and what its roles may call."""

import contextlib
import faulthandler
import gc
import importlib
import logging
import marshal
import sys
import traceback
import types
from multiprocessing.connection import Connection

import pytest
import torch
from _pytest.assertion import rewrite

import tensorferry as ferry

CALL_LIMIT = 20
ROLE_LIMIT = 60

logged = []
"""The library's log records in this process."""
_pipe = None


class OtherRoleEndedError(Exception):
    pass


def meet():
    """Returns once every role has called it. It uses neither the library nor the GPU."""
    _pipe.send(("meet", "", True))
    if not _pipe.recv():
        raise OtherRoleEndedError


def main():
    global _pipe
    _pipe = Connection(int(sys.argv[1]))
    faulthandler.enable()
    logger = logging.getLogger("tensorferry")
    logger.addHandler(logging.StreamHandler())
    logger.addFilter(lambda record: logged.append(record) or True)
    torch.cuda.set_device(int(sys.argv[2]))
    _warm_up_torch()
    gc.freeze()  # The collection after each role is then quick.
    with contextlib.suppress(EOFError, ConnectionError):
        _pipe.send(True)
        while True:
            module, code, cells, worker = _pipe.recv()
            faulthandler.dump_traceback_later(ROLE_LIMIT, exit=True)
            kind, text = _outcome_of(_function_of(module, code, cells), worker)
            _pipe.send((kind, text, _clean_up()))
            faulthandler.cancel_dump_traceback_later()


def _warm_up_torch():
    """CUDA loads a kernel at its first use, and that could wait for a test's spinning one."""
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.empty(4 << 20, dtype=torch.uint8, device="cuda").fill_(1)
        torch.empty(4 << 20, dtype=torch.uint8, pin_memory=True).copy_(tensor.clone())
    del tensor
    _clean_up()


def _function_of(module, code, cells):
    names = vars(importlib.import_module(module))
    # The code's asserts were rewritten by pytest, and need these two to explain a failure.
    names |= {"@py_builtins": sys.modules["builtins"], "@pytest_ar": rewrite}
    return types.FunctionType(marshal.loads(code), names, closure=tuple(map(types.CellType, cells)))


def _outcome_of(role, options):
    try:
        gpus = [torch.cuda.current_device()]
        with ferry.Worker(**options, gpus=gpus, timeout=CALL_LIMIT) as worker:
            _play(role, worker.join("test"))
    except OtherRoleEndedError:
        return "stopped", ""
    except pytest.skip.Exception as skipped:
        return "skipped", skipped.msg
    except (Exception, pytest.fail.Exception):
        return "failed", traceback.format_exc()
    return "passed", ""


def _play(role, session):
    try:
        meet()
        role(session)
        meet()
    except BaseException:
        with contextlib.suppress(ferry.Error):
            session.close(timeout=2)  # The other roles' calls then fail at once.
        raise


def _clean_up():
    """False if the process can run no more roles, as after a GPU fault or a broken capture."""
    try:
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.current_stream() == torch.cuda.default_stream()
    except RuntimeError:
        traceback.print_exc()
        return False
