import json
import re
import shutil
import urllib.request
from pathlib import Path

import numpy as np
from manual import stage

import tensorferry as ferry

if not shutil.which("grpcurl"):
    stage.skip("needs grpcurl on the PATH")


def get(address, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://{address}{path}").read().decode()


def spans():
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    return [(event["cat"], event["name"]) for event in events if event["ph"] == "X"]


def lists_what_is_held():
    held = stage.python(".describe(", client=client).printed
    return (
        "rollout/replica:0/task:0 has not received late of step 4" in held
        and "rollout/replica:0/task:0'] have held 2 blocks" in held
    )


servers = stage.start("--metrics")
stage.eventually(lambda: "ready" in servers.output)
session, rollout = stage.sessions("trainer/0", "rollout/0")

waiting = rollout.irecv("x", source="trainer/0")
stage.start("--watch").expect("no such message has been sent")

session.send("late", np.zeros(3), to="rollout/0", step=4)
lease = session.expose("kv", np.zeros((4, 2))).lease([1, 2])
remote = rollout.open("kv", "trainer/0")
remote.claim(lease.ticket)
client = ferry.Client("127.0.0.1")
stage.eventually(lists_what_is_held)  # A slow worker's part is left out.
remote.release(lease.ticket)

# The tables name every metric.
((worker,),) = (group["targets"] for group in json.loads(get("127.0.0.1:7421", "/targets")))
served = get("127.0.0.1:7421", "/metrics") + get(worker, "/metrics")
names = set(re.findall(r"# TYPE tensorferry_(?:master_)?(\w+)", served))
assert len(names) > 20
assert {name for name in names if f"`{name}`" not in stage.PAGE.path.read_text()} == set()

assert "/job:w/replica:0/task:0" in stage.shell("tensorferry trace")
assert {kind for kind, _ in spans()} <= {"rpc"}  # Those of `status --watch`.
stage.python(".trace(", session=session)
assert ("send", "x") in spans()

answers = stage.shell("grpcurl -plaintext")
assert all(text in answers for text in ('"SERVING"', "ProfilerService", "/job:w/replica:0/task:0"))

guarded = stage.master(f"{stage.HOST}:7430", token="secret")
stage.worker("guarded/0", guarded.address, token="secret")
assert "/job:guarded/" in stage.shell("tensorferry authority", TENSORFERRY_TOKEN="secret")
assert b"/job:guarded/" in stage.python("import grpc", token="secret").answer
