import numpy as np
import torch
import torch.distributed as dist
from manual import stage

stage.master()
trainer, *rollouts = stage.sessions("trainer/0", "rollout/0", "rollout/1")
weights = np.arange(1 << 20, dtype=np.float32)
outs = [np.zeros_like(weights) for _ in rollouts]
receiving = [
    stage.meanwhile(stage.python, "On each rollout", session=session, weights=out)
    for session, out in zip(rollouts, outs, strict=True)
]
stage.python("On trainer/0", session=trainer, weights=weights)
for received, out in zip(receiving, outs, strict=True):
    received.result()
    assert np.array_equal(out, weights)


def roll_out(session):
    session.barrier("start", count=3)
    session.send("trajectory", {"reward": 0.5}, to="trainer/0")


for session in rollouts:
    stage.meanwhile(roll_out, session)
assert stage.python("session.barrier", session=trainer).printed.count(" 0.5\n") == 2

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
stage.python("all_reduce", session=trainer, weights=torch.zeros(2), gradient=torch.full([2], 10.0))
assert all(each.recv("weights", "trainer/0").tolist() == [-1, -1] for each in rollouts)
