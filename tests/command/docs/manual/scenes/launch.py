import os
import shutil
from pathlib import Path

from manual import stage
from manual.pages import ROOT

if not (shutil.which("torchrun") and shutil.which("mpirun")):
    stage.skip("needs torchrun and mpirun on the PATH")

Path("deploy").symlink_to(ROOT / "deploy")
os.environ |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

for output in (
    stage.shell("torchrun/run", HOSTS=stage.HOST, TENSORFERRY_TOKEN="secret"),
    stage.shell("mpirun/run", HOSTS=stage.HOST),
):
    assert "sent to ring/1 by shm" in output, output
    assert "sent to ring/0 by shm" in output, output
