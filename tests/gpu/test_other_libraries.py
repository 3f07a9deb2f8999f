"""CuPy's and JAX's GPU arrays go in, and results go back to them through DLPack."""

import importlib.util

import numpy as np
import pytest
import torch
from checks import assert_path, assert_stays_pending
from gate import Gate
from peers import run
from samples import random_bits

SHAPE = 1024, 768


def needs(library):
    is_missing = importlib.util.find_spec(library) is None
    return pytest.mark.skipif(is_missing, reason=f"{library} is not installed")


def numbers(seed):
    return random_bits(SHAPE, seed, torch.int32).numpy()


def echo_of(count):
    def echo(session):
        for _ in range(count):
            session.send("back", session.recv("x", source="user/0", device="cuda"), to="user/0")

    return echo


def jax_with_its_gpu():
    import jax

    try:
        return jax, jax.devices("gpu")[0]
    except RuntimeError as error:
        pytest.skip(f"JAX finds no GPU: {error}")


@needs("cupy")
def test_cupy_arrays_are_sources_destinations_and_results(pair, transport):
    def user(session):
        import cupy

        array, out = cupy.asarray(numbers(1)), cupy.asarray(numbers(0))
        session.send("x", array.T, to="echo/0")
        result = cupy.from_dlpack(session.recv("back", source="echo/0", device="cuda"))
        np.testing.assert_array_equal(result.get(), numbers(1).T)

        session.send("x", array[:512], to="echo/0")
        session.recv("back", source="echo/0", out=out[::2])
        expected = numbers(0)
        expected[::2] = numbers(1)[:512]
        np.testing.assert_array_equal(out.get(), expected)
        assert_path(session, "echo/0", transport)

    run(pair, user, echo_of(2), transport=transport)


@needs("cupy")
@pytest.mark.parametrize("is_named", [False, True], ids=["current", "named"])
def test_a_send_waits_for_cupys_stream(pair, is_named):
    def user(session):
        import cupy

        array, new = cupy.asarray(numbers(0)), cupy.asarray(numbers(1))
        session.send("x", array, to="echo/0")
        session.recv("back", source="echo/0", out=array)
        stream = cupy.cuda.Stream(non_blocking=True)
        with Gate(stream.ptr):
            array.data.copy_from_device_async(new.data, new.nbytes, stream)
            if is_named:
                sent = session.isend("x", array, to="echo/0", stream=stream)
            else:
                with stream:
                    sent = session.isend("x", array, to="echo/0")
            assert_stays_pending(sent)
        sent.wait()
        np.testing.assert_array_equal(np.asarray(session.recv("back", source="echo/0")), numbers(1))

    run(pair, user, echo_of(2))


@needs("jax")
def test_jax_arrays_are_sources_and_results(pair, transport):
    def user(session):
        jax, gpu = jax_with_its_gpu()
        halves = (numbers(2) % 256).astype(jax.numpy.bfloat16)
        # JAX returns before it has computed the first.
        arrays = ~jax.device_put(numbers(1), gpu), jax.device_put(halves, gpu)
        for array, expected in zip(arrays, (~numbers(1), halves), strict=True):
            session.send("x", array, to="echo/0")
            result = jax.numpy.from_dlpack(session.recv("back", source="echo/0", device="cuda"))
            assert (result.devices(), result.dtype) == ({gpu}, expected.dtype)
            np.testing.assert_array_equal(np.asarray(result).view("u1"), expected.view("u1"))

    run(pair, user, echo_of(2), transport=transport)
