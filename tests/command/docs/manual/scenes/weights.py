import asyncio

import numpy as np
import torch
from manual import stage

stage.master()
trainers = stage.sessions("trainer/0", "trainer/1")
readers = stage.sessions("rollout/0", "rollout/1", "rollout/2")
whole = np.arange(32.0).reshape(8, 4)


def train(model):
    model.w += 1


for session in trainers:
    model = stage.model(w=whole.copy())
    stage.python("train(model)", session=session, model=model, train=train, torch=torch)
for session in readers:
    model = stage.model(w=np.zeros_like(whole)).bfloat16()
    assert stage.python("wait_version", session=session, model=model).fetched.version == 7
    assert model.w.tolist() == (whole + 7).tolist()

trainers[0].publish("attention", {"q": whole, "k": whole + 100, "v": whole + 200})
qkv = np.zeros((12, 4))
out = stage.python("qkv", qkv=qkv, n=4, rank=1, N=8, D=4).out
readers[0].fetch("attention", out=out)
assert np.array_equal(qkv, np.concatenate([whole[4:], whole[4:] + 100, whole[4:] + 200]))

loaded = {}
shown = stage.python("load_weights", session=readers[1], load_weights=loaded.update).printed
assert shown == "w (8, 4) bfloat16\n"
assert loaded["w"].tolist() == (whole + 7).tolist()


def adam(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 2)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


before, after = adam(0), adam(1)
before["model"](torch.ones(2)).sum().backward()
before["optimizer"].step()
stage.python('"checkpoint", state', session=trainers[0], step=5, **before)
assert stage.python("load_state_dict", session=trainers[1], **after).step == 5
assert torch.equal(after["model"].weight, before["model"].weight)
assert after["optimizer"].state_dict()["state"][0]["step"] == 1


async def both(trainer, reader):
    await asyncio.gather(trainer.hand_over(1), reader.load())


trainer = stage.python("async def", session=trainers[0], model=before["model"])
reader = stage.python("async def", session=readers[2])
asyncio.run(both(trainer, reader))
