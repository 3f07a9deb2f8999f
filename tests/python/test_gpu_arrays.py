import os
import sys
from pathlib import Path

import pytest

import tensorferry as ferry

DRIVER = Path(ferry.__file__).parents[2] / "simulated-gpu"


def test_gpu_arrays_and_streams_on_the_simulated_driver(programs):
    if not DRIVER.exists():
        pytest.skip("this build has no CUDA support")
    libraries = f"{DRIVER}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    env = {"LD_LIBRARY_PATH": libraries, "RANK": "3", "LOCAL_RANK": "3"}
    programs.finish(
        programs.launch(sys.executable, Path(__file__).with_name("gpu_program.py"), env=env)
    )
