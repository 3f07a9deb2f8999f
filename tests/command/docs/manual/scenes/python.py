import sys
from pathlib import Path

from manual import stage

assert stage.python("ferry.Master").printed == "[[0 1 2]\n [3 4 5]] shm\n"

Path("rank.py").write_text(f"""
import types, tensorferry as ferry
model = types.SimpleNamespace(to=lambda device: print(worker.name, len(session.members()) > 0))
{stage.block("from_env").text}
""")
launch = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
ranks = [stage.command(sys.executable, "rank.py", RANK=rank, **launch) for rank in "01"]
assert all(f"/job:worker/replica:0/task:{i}" in rank.finish() for i, rank in enumerate(ranks))
