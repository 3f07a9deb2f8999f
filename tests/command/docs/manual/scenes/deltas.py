import numpy as np
import torch
from manual import stage

stage.master()
*trainers, reader = stage.sessions("trainer/0", "trainer/1", "rollout/0", transport="tcp")
weights = np.random.default_rng(0).standard_normal((512, 512), np.float32)
model = stage.model(w=weights)
rollout = stage.model(w=np.zeros_like(weights)).bfloat16()


def publish(step):
    weights[step, :100] += 1
    for session in trainers:
        stage.python("session.publish", session=session, model=model, step=step, torch=torch)


received = []
for step in 1, 2:
    publish(step)
    received.append(int(stage.python("got =", session=reader, rollout=rollout).printed))
    assert torch.equal(rollout.w, model.w.bfloat16())
assert received[1] < received[0] / 100

publish(3)
agreed = []
stage.python("prefetch", session=reader, rollout=rollout, generate=repr, agree_on=agreed.append)
assert agreed == [3]
assert torch.equal(rollout.w, model.w.bfloat16())
