import filecmp
import sys
from pathlib import Path

import numpy as np
from manual import stage
from safetensors.numpy import save_file

import tensorferry as ferry

rows = np.arange(1024, dtype="float32").reshape(512, 2)

stage.command(
    stage.cpp(
        "Worker::Start",
        before="""
    Session rollout = cluster.Join("rollout/0");
    const Future<Message> received = rollout.Recv("x", {.source = "trainer/0"});
    const float data[] = {0, 1, 2, 3, 4, 5};
""",
        after="""
    Must(status);
    EXPECT(Must(received.Wait()).tensor.data<float>()[5] == 5);
""",
    )
).finish()

Path("rank.py").write_text(f"""
import os, numpy, torch
weights = numpy.arange(4) * (os.environ["RANK"] == "0")
model = torch.nn.Module()
model.register_buffer("w", torch.from_numpy(weights))
{stage.block("from_env").text}
print(weights)
""")
launch = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
ranks = [stage.command(sys.executable, "rank.py", RANK=rank, **launch) for rank in "01"]
assert all("[0 1 2 3]" in rank.finish() for rank in ranks)

# Its master serves the blocks that follow.
save_file({"x": rows}, "model.safetensors")
stage.shell("tensorferry send")
assert filecmp.cmp("model.safetensors", "copy.safetensors", shallow=False)

session, other = stage.sessions("prefill/0", "trainer/1")
other.publish("policy", {"w": ferry.Shard(rows[256:], (256, 0), (512, 2))}, version=7, publishers=2)
trainer = {"w": ferry.Shard(rows[:256], (0, 0), (512, 2))}
copy, layers = np.zeros_like(rows), [np.arange(200).reshape(2, 100)]
stage.python(
    "publish", session=session, trainer=trainer, rollout=stage.model(w=copy), layers=layers
)
assert np.array_equal(copy, rows)
assert layers[0][1, :3].tolist() == [190, 104, 117]

stage.sessions("stage/0", ops=[ferry.op(lambda x: x + 1, name="body")])
stage.sessions("stage/1", ops=[ferry.op(lambda x: x * 2, name="head")])
results = stage.python("ferry.Graph", session=session, batches=list(rows[:3])).results
assert np.array_equal(results, (rows[:3] + 1) * 2)

Path("shards").mkdir()
save_file({"x": rows}, "shards/0.safetensors")
stage.worker("data/0", run_tasks=True)
batches = []
names = {"client": ferry.Client("127.0.0.1"), "worker": stage.worker("trainer/0")}
stage.python("create_dataset", **names, step=batches.append)
assert [len(batch["x"]) for batch in batches] == [256] * 2 * 90
