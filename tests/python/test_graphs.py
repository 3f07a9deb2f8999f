import asyncio
import contextlib
import itertools
import pickle
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorferry as ferry

EXAMPLES = Path(__file__).parents[2] / "examples"
PLUGIN = Path(ferry.__file__).parent / "bin/libscale_plugin.so"
WIDTHS = 8, 16, 32, 64
DTYPES = [
    "bool",
    *(f"{u}int{n}" for u in ("", "u") for n in WIDTHS),
    *(f"float{n}" for n in WIDTHS[1:]),
]


@pytest.fixture
def driver(master):
    """Makes the session of a/0, in which b/0 has the given ops."""
    with contextlib.ExitStack() as stack:

        def start(*ops, **options):
            b = stack.enter_context(ferry.Worker("b/0", master.address, ops=ops, **options))
            stack.enter_context(b.join("s"))
            return stack.enter_context(ferry.Worker("a/0", master.address, timeout=60)).join("s")

        yield start


@pytest.mark.parametrize("example", ["parameter_server.py", "graph_pipeline.py"])
def test_example_matches_one_process(programs, example):
    output = programs.finish(programs.launch(sys.executable, EXAMPLES / example))
    assert "the same as in one process" in output


def test_random_graphs_match_numpy(pair):
    random = np.random.default_rng(7)
    for _ in range(20):
        graph, feeds, values = ferry.Graph(), {}, {}
        for _ in range(40):
            device = random.choice(["a/0", "b/0", ""])
            kind = random.integers(6 if values else 2)
            name = random.choice(list(values)) if values else None
            x = values.get(name)
            fellows = [n for n, v in values.items() if v.dtype == x.dtype]
            if kind < 2:
                shape = random.choice([1, 4, 90], 2)
                y = random.integers(0, 50, shape).astype(random.choice(DTYPES))
                if kind == 0:
                    node = graph.constant(y, device=device)
                else:
                    feeds[node := graph.placeholder(y.dtype, device=device)] = y
            elif kind == 2:
                dim, start, stop = random.integers(-2, 2), *random.integers(-6, 95, 2)
                node = graph.slice(name, start, stop, dim=dim, device=device)
                y = x.swapaxes(0, dim)[start:stop].swapaxes(0, dim)
            elif kind == 3:
                other = random.choice([n for n in fellows if values[n].shape == x.shape])
                node, y = graph.add(name, other, device=device), x + values[other]
            elif kind == 4:
                dim = random.integers(2)
                fits = [n for n in fellows if values[n].shape[1 - dim] == x.shape[1 - dim]]
                parts = [name, *random.choice(fits, 2)]
                node = graph.concat(parts, dim, device=device)
                y = np.concatenate([values[n] for n in parts], dim)
            else:
                node = graph.identity(name, device=device, after=random.choice(list(values), 2))
                y = x
            values[node] = y
        pair.a.extend(ferry.Graph.from_text(graph.to_text()))
        wanted = list(random.choice(list(values), 10))
        for name, got in zip(wanted, pair.b.run(wanted, feeds), strict=True):
            np.testing.assert_array_equal(got, values[name], strict=True)


def test_casts_match_numpy_and_saturate_where_it_is_undefined(pair):
    graph, expected = ferry.Graph(), {}
    for source, target in itertools.product(DTYPES, DTYPES):
        numbers = [0, 1, 2.75, 100.5, 127] + [-3, 70_000] * ("int" in source)
        x = np.array(numbers).astype(np.int64 if "int" in source else source).astype(source)
        with np.errstate(over="ignore"):
            expected[graph.cast(graph.constant(x), target)] = x.astype(target)
    wild = graph.constant([np.nan, np.inf, -np.inf, 1e30, -1.5], "float32")
    for target in DTYPES[1:9]:
        least, most = np.iinfo(target).min, np.iinfo(target).max
        expected[graph.cast(wild, target)] = np.array(
            [0, most, least, most, max(least, -1)], target
        )
    pair.a.extend(graph)
    for got, wanted in zip(pair.a.run(list(expected)), expected.values(), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_torch_tensors_and_modules(driver):
    layer = torch.nn.Linear(4, 3)
    session = driver(ferry.op(layer, name="layer"))
    graph = ferry.Graph()
    x = graph.placeholder(torch.float32, (None, 4))
    half = graph.cast(graph.node("layer", x), torch.bfloat16)
    y = graph.add(half, graph.constant(torch.tensor(0.3, dtype=torch.bfloat16)))
    session.extend(graph)
    batch = torch.randn(5, 4)
    assert torch.equal(
        session.run(y, {x: batch}), layer(batch).bfloat16() + torch.tensor(0.3).bfloat16()
    )


def test_functions_get_attrs_and_may_change_their_inputs(master, driver):
    @ferry.op(outputs=2)
    def split(values, *more, at, label, scale, flip, order):
        assert (label, scale, flip, order, len(more)) == ("é", 0.5, True, [1, 0], 1)
        values *= 2
        return values[:at], float(values[at:].sum())

    session = driver(split)
    graph = ferry.Graph()
    x = graph.constant([1, 2, 3], device="b/0")
    attrs = {"at": np.int32(1), "label": "é", "scale": 0.5, "flip": True, "order": (1, 0)}
    parts = graph.node(split, x, x, attrs=attrs)
    session.extend(graph)
    for _ in range(2):
        assert [each.tolist() for each in session.run([parts, f"{parts}:1"])] == [[2], 10.0]
    with ferry.Client(master.address) as client:
        (listed,) = (each for each in client.list_ops() if each.workers)
    b = "/job:b/replica:0/task:0"
    assert listed == ferry.OpInfo("split", ["any", "any..."], ["any"] * 2, True, False, [b])


@pytest.mark.parametrize(
    ("behave", "kind", "words"),
    [
        (lambda: 1 / 0, ferry.Error, "ZeroDivisionError: division by zero"),
        (lambda: sys.exit(3), ferry.Error, "SystemExit: 3"),
        (lambda: (1, 2), ferry.InvalidArgument, "returned 2 values"),
        (lambda: None, ferry.InvalidArgument, "returned 0 values"),
        (lambda: "text", ferry.Error, "str is not a tensor"),
    ],
)
def test_failing_function_fails_only_its_step(driver, caplog, behave, kind, words):
    session = driver(ferry.op(behave, name="f"))
    graph = ferry.Graph()
    graph.node("f", name="bad")
    graph.constant(1, name="good", device="b/0")
    session.extend(graph)
    with pytest.raises(kind, match=f'/job:b.*"bad".*{words}'):
        session.run("bad")
    assert "Traceback" in caplog.text
    assert session.run("good") == 1


def test_functions_run_at_once_and_learn_of_a_cancel(driver):
    meeting, noticed = threading.Barrier(3), threading.Semaphore(0)

    @ferry.op(outputs=0)
    def linger():
        meeting.wait(60)
        for _ in range(60_000):
            if ferry.step_cancelled():
                return noticed.release()
            threading.Event().wait(0.001)

    session = driver(linger)
    graph = ferry.Graph()
    targets = [graph.node(linger), graph.node(linger)]
    session.extend(graph)
    step = session.make_callable(targets=targets).irun()
    meeting.wait(60)
    step.cancel()
    with pytest.raises(ferry.Cancelled):
        step.wait()
    assert noticed.acquire(timeout=60)
    assert noticed.acquire(timeout=60)


def test_callable_is_bound_to_buffers_and_awaitable(pair):
    graph = ferry.Graph()
    with graph.device("b/0"):
        total = graph.variable("total", "float64", 3)
    with graph.device("a/0"):
        x = graph.placeholder("float64")
        start, add = graph.assign(total, x), graph.assign_add(total, x)
    pair.a.extend(graph)
    fed, out = np.zeros(3), np.zeros((3, 2))[:, 1]
    pair.a.run(feeds={x: fed}, targets=start)
    with pair.a.make_callable(add, {x: fed}, out=out) as step:
        for fed[:] in [1, 2, 3], [10, 20, 30]:
            assert step() is out
        assert out.tolist() == [11, 22, 33]

        async def once_more():
            return await step.irun(np.ones(3))

        assert asyncio.run(once_more()).tolist() == [12, 23, 34]
        with pytest.raises(ferry.InvalidArgument, match="was given 2"):
            step(fed, fed)
        assert "cluster" in step.to_dot()
    with pytest.raises(ferry.Error, match="released"):
        step()


def test_partial_run_and_clients_graph(master, driver):
    session = driver(plugins=PLUGIN)
    graph = ferry.Graph()
    x, y = graph.placeholder("float32"), graph.placeholder("float32")
    scaled = graph.node("scale", x, attrs={"factor": 1.5})
    total = graph.add(scaled, y)
    with ferry.Client(master.address) as client:
        version = client.describe().sessions[0].version
        assert client.extend_session("s", version=version, graph=graph).nodes == 4
        assert client.create_session("t", graph=ferry.Graph.from_bytes(graph.to_bytes())).nodes == 4
    with session.partial_run([scaled, total], [x, y]) as run:
        first = run.run(scaled, {x: np.float32([2, 4])})
        assert run.run([total], {y: first})[0].tolist() == [6, 12]


@ferry.op(outputs="int64")
def twice(x):
    return x * 2


def test_ops_can_be_pickled_and_numbers_fed(driver):
    assert pickle.loads(pickle.dumps(ferry.op(abs, name="size")))(-1) == 1
    session = driver(pickle.loads(pickle.dumps(twice)))
    graph = ferry.Graph()
    y = graph.node(twice, graph.placeholder("int64", name="x"))
    session.extend(graph)
    assert session.run(y, {"x": [1, 2]}).tolist() == [2, 4]
    with pytest.raises(ferry.InvalidArgument, match="1 fetches, but 0"):
        session.run([y], {"x": 1}, out=[])


@pytest.mark.parametrize(
    ("inner", "merged"),
    [
        ("cpu", "/job:b/replica:0/task:1/device:CPU"),
        ("/task:2", "/job:b/replica:0/task:2/device:GPU:3"),
        ("/job:ps", "/job:ps/device:GPU:3"),
    ],
)
def test_device_fills_in_what_a_node_leaves_open(inner, merged):
    graph = ferry.Graph()
    with graph.device("b/1"), graph.device("cuda:3"):
        graph.identity("x", device=inner)
    assert f'device: "{merged}' in graph.to_text()


def test_callable_refuses_a_forked_child(programs):
    source = """
        import os
        master = ferry.Master("127.0.0.1:0")
        session = ferry.Worker("a/0", master.address).join("s")
        graph = ferry.Graph()
        one = graph.constant(1)
        session.extend(graph)
        step = session.make_callable(one)
        if os.fork() == 0:
            try:
                step()
            except ferry.Error as error:
                print(error.code)
            os._exit(0)
        os.wait()
        print(step())
    """
    assert programs.run(source, quiet=False) == "FAILED_PRECONDITION\n1\n"


def test_mistakes_are_named():
    graph = ferry.Graph()
    with pytest.raises(TypeError, match="inputs must be a str"):
        graph.add(np.ones(1), "x")
    with pytest.raises(ferry.InvalidArgument, match="is not a dtype"):
        graph.placeholder("float")
    with pytest.raises(TypeError, match="the attr 'sizes'"):
        graph.node("f", attrs={"sizes": [0.5]})
    with pytest.raises(ferry.InvalidArgument, match="has no name"):
        ferry.op(lambda: 1)
    assert graph.to_text() == ""


def test_exit_while_a_function_never_returns(programs):
    source = """
        import threading
        entered = threading.Event()
        def forever():
            entered.set()
            threading.Event().wait()
        master = ferry.Master("127.0.0.1:0")
        session = ferry.Worker("a/0", master.address, ops=[forever]).join("s")
        graph = ferry.Graph()
        graph.node(forever, name="f")
        session.extend(graph)
        step = session.make_callable("f").irun()
        print(entered.wait(60))
    """
    assert programs.run(source, quiet=False) == "True\n"
