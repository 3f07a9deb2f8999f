import os

import pytest
from random_models import save_model
from weight_trainers import SIZES, start_server


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, **SIZES)
    return folder


@pytest.fixture(scope="session")
def server(model_folder):
    """Two tensor-parallel ranks. Each test sends it weights of its own first."""
    options = "--tensor-parallel-size=2", "--worker-extension-cls=weight_probes.Probes"
    env = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{os.path.dirname(__file__)}"}
    with start_server(model_folder, *options, env=env) as server:
        yield server.wait_ready()
