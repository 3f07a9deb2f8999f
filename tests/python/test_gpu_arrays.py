import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensorferry as ferry

DRIVER = Path(ferry.__file__).parents[2] / "simulated-gpu"


@pytest.fixture
def simulated():
    if not DRIVER.exists():
        pytest.skip("this build has no CUDA support")
    return {"LD_LIBRARY_PATH": f"{DRIVER}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}


def test_gpu_arrays_and_streams_on_the_simulated_driver(programs, simulated):
    env = simulated | {"RANK": "3", "LOCAL_RANK": "3"}
    programs.finish(
        programs.launch(sys.executable, Path(__file__).with_name("gpu_program.py"), env=env)
    )


def test_results_come_from_pytorchs_allocator(programs, simulated):
    program = Path(__file__).with_name("torch_allocator_program.py")
    stand_in = DRIVER.with_name("simulated-torch") / "libtorch_cuda.so"
    programs.finish(programs.launch(sys.executable, program, stand_in, env=simulated))


@pytest.mark.parametrize("queues", ["1", "8"])
def test_worker_warns_of_a_single_gpu_queue(simulated, queues):
    program = "import tensorferry as f; m = f.Master('127.0.0.1:0'); f.Worker('a/0', m.address)"
    env = os.environ | simulated | {"CUDA_DEVICE_MAX_CONNECTIONS": queues}
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=env,
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )
    assert ("CUDA_DEVICE_MAX_CONNECTIONS=1" in result.stderr) == (queues == "1")
