import numpy as np
from manual import stage
from manual.pages import ROOT

import tensorferry as ferry

plugin = stage.compile_cpp(ROOT / "examples/scale_plugin.cc", "scale.so", "-shared", "-fPIC")
BEFORE = f"""
    Worker& worker = cluster.Start({{.name = "stage/0", .plugins = {{"{plugin}"}}}});
    Session stage = Must(worker.Join("demo"));
    Session session = cluster.Join("caller/0");
    const float input[8] = {{0, 1, 2, 3, 4, 5, 6, 7}};
    float output[8] = {{}};
"""
stage.command(
    stage.cpp("MakeCallable", BEFORE, "Must(result.Wait()); EXPECT(output[7] == 14);")
).finish()

master = stage.master().address
session, _ = stage.sessions("worker/0", "ps/0")
assert stage.python("assign_add", session=session).printed == "[2. 4.]\n"

graph = ferry.Graph()
rows, index = graph.constant([2, 4, 6], "float32"), graph.constant([2, 0], "int64")
ran = stage.python("@ferry.op", master=master, graph=graph, rows=rows, index=index)
with ran.worker.join("demo"):
    session.extend(graph)
    assert session.run(ran.picked).tolist() == [3, 1]

    session.extend(ferry.Graph.from_text(stage.block('op: "placeholder"').text))
    assert session.run("y", {"x": np.float32([1, 1])}).tolist() == [1.5, 2]
