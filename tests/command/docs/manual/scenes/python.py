import asyncio
import sys
from pathlib import Path

import numpy as np
from manual import stage

import tensorferry as ferry

assert stage.python("ferry.Master").printed == "[[0 1 2]\n [3 4 5]] shm\n"

with (
    ferry.Master("127.0.0.1:0") as master,
    ferry.Worker("loader/0", master.address) as loader,
    ferry.Worker("trainer/0", master.address) as trainer,
):
    receiving = trainer.join("demo").irecv("batch", source="loader/0")
    images = np.arange(224, dtype=np.uint8)
    stage.python("worker.empty", worker=loader, session=loader.join("demo"), images=images)
    assert (receiving.wait() == images).all()

stage.master()
actors = stage.sessions("actor/0", "actor/1")
sent = [each.isend("reward", 1.5, to="learner/0") for each in actors]
rewards = []
asyncio.run(stage.python("def serve", asyncio=asyncio, print=rewards.append).serve("127.0.0.1"))
assert rewards == [1.5, 1.5]
stage.close()

Path("rank.py").write_text(f"""
import types, tensorferry as ferry
model = types.SimpleNamespace(to=lambda device: print(worker.name, len(session.members()) > 0))
{stage.block("from_env").text}
""")
launch = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
ranks = [stage.command(sys.executable, "rank.py", RANK=rank, **launch) for rank in "01"]
assert all(f"/job:worker/replica:0/task:{i}" in rank.finish() for i, rank in enumerate(ranks))
