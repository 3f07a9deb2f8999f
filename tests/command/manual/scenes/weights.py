import numpy as np
from manual import stage

import tensorferry as ferry

stage.master()
trainers = stage.sessions("trainer/0", "trainer/1")
readers = stage.sessions("rollout/0", "rollout/1", "rollout/2")
whole = np.arange(32.0).reshape(8, 4)
halves = [ferry.Shard(whole[first : first + 4], (first, 0), (8, 4)) for first in (0, 4)]
publishing = [
    stage.meanwhile(stage.python, "session.publish", session=session, model=stage.model(w=half))
    for session, half in zip(trainers, halves, strict=True)
]
for session in readers:
    copy = np.zeros_like(whole)
    assert stage.python("wait_version", session=session, model=stage.model(w=copy)).version == 7
    assert np.array_equal(copy, whole)
assert all(each.result().published.retired for each in publishing)

trainers[0].publish("attention", {"q": whole, "k": whole + 100, "v": whole + 200})
qkv = np.zeros((12, 4))
out = stage.python("qkv", qkv=qkv, n=4, rank=1, N=8, D=4).out
readers[0].fetch("attention", out=out)
assert np.array_equal(qkv, np.concatenate([whole[4:], whole[4:] + 100, whole[4:] + 200]))
