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
    stage.python("session.publish", session=session, model=model, train=train, torch=torch)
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
shown = stage.python("session.stream", session=readers[1], load_weights=loaded.update).printed
assert shown == "w (8, 4) bfloat16\n"
assert loaded["w"].tolist() == (whole + 7).tolist()
