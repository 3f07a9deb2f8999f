"""The data service from Python."""

import json
import pickle
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import tensorferry as ferry
from tensorferry.torch import JobDataset

EXAMPLES = Path(__file__).parents[2] / "examples"


def numbers(task):
    for number in range(task.start, task.stop):
        yield np.array(number)


class Service:
    def __init__(self, master, client, trainer):
        self.master, self.client, self.trainer = master, client, trainer
        self.workers = []

    def serve(self, *ops, **options):
        name = f"data/{len(self.workers)}"
        worker = ferry.Worker(name, self.master.address, ops=ops, run_tasks=True, **options)
        self.workers.append(worker)

    def submit(self, tasks, source=None, args=None, **options):
        name = f"d{len(self.client.list_datasets())}"
        self.client.create_dataset(name, tasks, source, args)
        return self.client.submit_job(name, **options)

    def read(self, *dataset, **options):
        return list(self.trainer.consume(self.submit(*dataset), **options))


@pytest.fixture
def service(master):
    with (
        ferry.Client(master.address, timeout=60) as client,
        ferry.Worker("trainer/0", master.address, timeout=60) as trainer,
    ):
        started = Service(master, client, trainer)
        yield started
        for worker in started.workers:
            worker.close()


def test_generator_gets_its_task_and_args_and_may_reuse_its_memory(service):
    def fill(task, scale, folder):
        buffer = torch.empty(20_000, dtype=torch.bfloat16)
        for step in range(2):
            yield buffer.fill_(step * scale), len(task.name + folder), [task.index, task.epoch]

    service.serve(fill)
    tasks = [Path("é\udcff"), ferry.Task("b", 1, 2)]
    job = service.submit(tasks, fill, {"scale": 0.5, "folder": Path("xy")}, epochs=2)
    seen = [
        (e.epoch, e.task, e.index, e.value[0].unique().item(), e.value[1], e.value[2].tolist())
        for e in service.trainer.consume(job).elements()
    ]
    assert seen == [
        (epoch, task, step, step / 2, 4 - task, [task, epoch])
        for epoch in range(2)
        for task in range(2)
        for step in range(2)
    ]
    assert service.client.read_dataset(job.dataset) == ferry.Dataset(
        [ferry.Task("é\udcff"), ferry.Task("b", 1, 2)], "fill", {"scale": 0.5, "folder": "xy"}
    )
    done = service.client.wait_job(job)
    assert (done.state, done.elements, done.workers[0].finished) == ("succeeded", 8, 4)
    kinds = [(op.name, op.kind) for op in service.client.list_ops() if op.workers]
    assert kinds == [("fill", "source")]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda task: iter([np.ones(1), {1}]), "set is not a tensor"),
        (lambda task: [{"x": {"y": object()}}], "'x/y': object is not"),
        (lambda task: (np.ones(1), np.ones(1)), "must yield its elements"),
        (lambda task: np.ones(3), "must yield its elements"),
        (lambda task: "text", "must yield its elements"),
        (lambda task: [(cycle := [], cycle.extend([cycle, cycle]))[:1]], "contains itself"),
        (lambda task: sys.exit(3), "SystemExit"),
        (lambda: [], "takes 0 positional"),
    ],
)
def test_mistakes_in_a_source_fail_the_job_with_their_cause(service, source, cause, caplog):
    service.serve(ferry.source(source, name="mistaken"))
    with pytest.raises(ferry.Aborted, match=cause):
        service.read(["only"], "mistaken")
    assert "the source 'mistaken' failed" in caplog.text


def test_mistakes_in_a_call_are_refused(service):
    create = service.client.create_dataset
    with pytest.raises(TypeError, match=r"tensorferry\.ranges"):
        create("d", range(10), numbers)
    with pytest.raises(TypeError, match="a path, a range or a Task"):
        create("d", [3], numbers)
    with pytest.raises(ValueError, match="step of 1"):
        create("d", [range(0, 9, 2)], numbers)
    with pytest.raises(TypeError, match="the argument 'f'"):
        create("d", ["a"], numbers, {"f": print})
    with pytest.raises(ValueError, match="kind"):
        service.trainer.consume("j", kind="jax")
    with pytest.raises(LookupError, match="no job"):
        service.client.cancel_job("j")
    assert ferry.ranges(5, 2) == [range(2), range(2, 4), range(4, 5)]


def test_abandoned_generator_is_closed(service):
    closed = threading.Event()

    def endless(task):
        try:
            for _ in range(1 << 20):
                yield np.zeros(10_000)
        finally:
            closed.set()

    service.serve(endless)
    for _ in service.trainer.consume(service.submit(["a"], endless)):
        break
    assert closed.wait(60)
    assert service.client.list_jobs()[0].consumers == []


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">i2", ">c16", "?"])
def test_npy_files_in_batches_and_ranges(service, tmp_path, order, dtype):
    array = (np.arange(42).reshape(7, 2, 3) % 11).astype(dtype, order=order)
    np.save(path := tmp_path / "a b.npy", array)
    service.serve()

    def read(task, **args):
        return [each.tolist() for each in service.read([task], None, args)]

    rows = array.tolist()
    assert read(path) == [rows]
    assert read(path, batch=3) == [rows[:3], rows[3:6], rows[6:]]
    assert read(ferry.Task(str(path), 2, 99), batch=2, drop_last=True) == [rows[2:4], rows[4:6]]
    assert read(ferry.Task(str(path), 5)) == [rows[5:]]


def test_safetensors_files_come_as_dicts(service, tmp_path):
    x, y = torch.arange(10).bfloat16().view(5, 2), torch.arange(5)
    safetensors.torch.save_file({"x": x, "y": y}, tmp_path / "a.safetensors")
    service.serve()
    first, last = service.read(tmp_path, None, {"batch": 4}, kind="torch")
    assert torch.equal(first["x"], x[:4])
    assert (last["x"].tolist(), last["y"].tolist()) == ([[8, 9]], [4])


def test_bad_files_are_skipped_with_their_causes(service, tmp_path):
    (data := tmp_path / "data").mkdir()
    np.save(tmp_path / "outside.npy", np.ones(2))
    (data / "link.npy").symlink_to(tmp_path / "outside.npy")
    np.save(data / "good.npy", np.ones(2))
    np.save(data / "scalar.npy", np.array(1))
    np.save(data / "words.npy", np.array(["a"]))
    (data / "cut.npy").write_bytes((data / "good.npy").read_bytes()[:-1])
    safetensors.numpy.save_file({"a": np.ones(2), "b": np.ones(3)}, data / "uneven")
    causes = {
        data / "missing.npy": "No such file",
        data / "../outside.npy": "outside the worker's data folders",
        data / "link.npy": "outside the worker's data folders",
        data / "scalar.npy": "no rows",
        data / "words.npy": "not numbers",
        data / "cut.npy": "truncated",
        data / "uneven": "its tensors have different numbers of rows",
        ferry.Task(str(data / "good.npy"), 3): "the file has 2 rows",
    }
    service.serve(data_dirs=data)
    job = service.submit([*causes, data / "good.npy"], args={"batch": 2}, skip_failed=True)
    assert [each.tolist() for each in service.trainer.consume(job)] == [[1, 1]]
    skipped = service.client.wait_job(job).skipped_tasks
    for skip, cause in zip(skipped, causes.values(), strict=True):
        assert cause in skip.error, skip


NESTED = [
    {"steps": [np.ones(2), np.ones(3)], "reward": 0.5, "prompt": "hi", 7: (None, b"x")},
    {"ragged": [[1], [2, 3]], "n": 1},
    [np.ones(1), "\udc80"],
    {"0.structure": np.ones(1), "n": 2**70},
    "text",
    None,
]


def test_nested_elements_keep_their_structure_and_flat_ones_are_tensors(service):
    flat = [{"n": 1, "ids": [[1, 2]]}, [np.ones(1), 2.5], [1, 2]]
    as_tensors = [
        {"n": np.array(1), "ids": np.array([[1, 2]])},
        (np.ones(1), np.array(2.5)),
        np.array([1, 2]),
    ]
    service.serve(ferry.source(lambda task: NESTED + flat, name="mixed"))
    assert repr(service.read(["only"], "mixed")) == repr(NESTED + as_tensors)
    dataset = JobDataset(service.trainer, service.submit(["only"], "mixed"))
    first, *rest = dataset
    assert (type(first["steps"][1]), first["reward"], len(rest)) == (torch.Tensor, 0.5, 8)


def test_sinks_get_and_store_nested_elements(service, tmp_path):
    def show(elements, path):
        Path(path).write_text(ascii(list(elements)))

    service.serve(ferry.source(lambda task: NESTED, name="nested"), ferry.sink(show))
    for output in (
        ferry.Output("stored", tmp_path),
        ferry.Output("shown", tmp_path, sink="show", source="nested"),
    ):
        service.client.wait_job(service.submit(["only"], "nested", output=output))
    stored, shown = (
        service.client.read_dataset(name).tasks[0].name for name in ("stored", "shown")
    )
    assert Path(shown).read_text() == ascii(NESTED)
    assert repr(list(service.trainer.consume(service.client.submit_job("stored")))) == repr(NESTED)
    tensors = safetensors.numpy.load_file(stored)
    assert tensors["2.structure"].tobytes() == b'[{"tensor":"[0]"},"\xed\xb2\x80"]'
    assert tensors["0/steps[1]"].tolist() == [1, 1, 1]


def test_shards_hold_any_elements_and_other_programs_read_them(service, tmp_path):
    made = [np.arange(3.0), {"a/b": np.ones((2, 0)), "c": np.int8([1])}, (np.array(5), 6), {}] * 3

    def mixed(task):
        yield from made[task.start : task.stop]

    service.serve(mixed)
    output = ferry.Output("shards", tmp_path / "new folder")
    service.client.wait_job(service.submit([range(12), range(0)], mixed, output=output))
    full, empty = (task.name for task in service.client.read_dataset("shards").tasks)
    assert safetensors.numpy.load_file(full)["1/c"].tolist() == [1]
    assert safetensors.numpy.load_file(empty) == {}
    np.testing.assert_equal(
        list(service.trainer.consume(service.client.submit_job("shards"))), made
    )
    np.testing.assert_equal(service.read([ferry.Task(full, 10)]), made[10:])


def test_python_sink_and_the_source_of_what_it_wrote(service, tmp_path):
    @ferry.sink
    def to_json(elements, path, indent):
        Path(path).write_text(json.dumps([each.tolist() for each in elements], indent=indent))

    def from_json(task):
        yield from json.loads(Path(task.name).read_text())

    service.serve(numbers, to_json, from_json)
    output = ferry.Output(
        "texts", tmp_path, sink=to_json, sink_args={"indent": 1}, source=from_json
    )
    service.client.wait_job(service.submit(ferry.ranges(10, 4), numbers, output=output))
    assert list(service.trainer.consume(service.client.submit_job("texts"))) == list(range(10))


def test_each_pass_of_a_data_loader_is_an_epoch(service):
    service.serve(numbers)
    job = service.submit(ferry.ranges(20, 3), numbers, epochs=2, shuffle_seed=-1)
    dataset = JobDataset(service.trainer, job)
    loader = torch.utils.data.DataLoader(dataset, batch_size=8)
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))
    with pytest.raises(ValueError, match="epochs=2"):
        iter(loader)
    with pytest.raises(ValueError, match="num_workers=0"):
        pickle.dumps(dataset)


def test_pass_goes_on_after_a_timeout_and_the_next_yields_what_it_left(service, caplog):
    job = service.submit([range(5)], numbers, epochs=2)
    dataset = JobDataset(service.trainer, job, timeout=6)  # Also for the calls that succeed.
    first = iter(dataset)
    with pytest.raises(TimeoutError, match="no worker"):
        next(first)
    service.serve(numbers)
    assert next(first) == 0
    assert sorted(map(int, dataset)) == [0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert caplog.text.count("what nobody took of epoch 0") == 1


def test_text_goes_as_bytes(service):
    service.serve(ferry.source(lambda task: [{"path": task.name.encode()}], name="names"))
    assert bytes(service.read(["a.jpg"], "names")[0]["path"]) == b"a.jpg"


def test_data_loader_processes_are_refused_and_exit_waits_for_no_task(programs):
    programs.run(
        """
        import numpy as np, pytest, torch
        from tensorferry.torch import JobDataset

        def zeros(task):
            for _ in range(1000):
                yield np.zeros(10_000)

        master = ferry.Master("127.0.0.1:0")
        worker = ferry.Worker("a/0", master.address, ops=[zeros])
        client = ferry.Client(master.address)
        client.create_dataset("d", ["a", "b"], zeros)
        consumer = worker.consume(client.submit_job("d", name="j"))
        next(consumer)
        with pytest.raises(ValueError, match="num_workers=0"):
            list(torch.utils.data.DataLoader(JobDataset(worker, "j"), num_workers=1))
        assert len([next(consumer) for _ in range(20)]) == 20
        """
    )


def test_ctrl_c_ends_a_wait_for_an_element(service):
    consumer = service.trainer.consume(service.submit([range(1)], numbers))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            next(consumer)
    finally:
        signal.signal(signal.SIGALRM, previous)
    service.serve(numbers)
    assert list(consumer) == [0]


def test_killed_consumer_loses_nothing_that_it_had_not_taken(service, programs):
    service.serve(numbers)
    job = service.submit(ferry.ranges(60, 10), numbers)
    doomed = programs.start(
        """
        import sys
        consumer = ferry.Worker("trainer/1", sys.argv[1]).consume(sys.argv[2])
        print([int(next(consumer)) for _ in range(25)])
        input()
        """,
        service.master.address,
        job.name,
    )
    assert json.loads(doomed.stdout.readline()) == list(range(25))
    while service.client.describe_job(job).finished < 2:
        assert doomed.poll() is None
    doomed.kill()
    while service.client.describe_job(job).consumers:
        assert service.client.describe_job(job).seconds < 60
    rest = sorted(map(int, service.trainer.consume(job)))
    assert 20 <= rest[0] <= 25
    assert rest == list(range(rest[0], 60))


def test_task_that_kills_its_workers_is_set_aside(service, programs):
    source = """
        import os, sys
        def fatal(task):
            if task.index == 2:
                os._exit(0)
            yield task.index
        worker = ferry.Worker(f"data/{sys.argv[2]}", sys.argv[1], ops=[fatal])
        worker.wait()
        """
    for task in range(4):
        programs.start(source, service.master.address, str(task))
    job = service.submit(list("abcdef"), "fatal", skip_failed=True)
    assert sorted(service.trainer.consume(job)) == [0, 1, 3, 4, 5]
    (skipped,) = service.client.wait_job(job).skipped_tasks
    assert (skipped.description, "the worker died" in skipped.error) == ('task 2 ("c")', True)


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_nested_elements_come_once_though_their_worker_is_lost(programs, fault):
    source = """
        import signal, sys
        def steps(task):
            for index in range(4):
                if index == 2 and sys.argv[3]:
                    signal.raise_signal(getattr(signal, sys.argv[3]))
                yield {"index": index, "data": [bytearray([index])], "by": sys.argv[2]}
        ferry.Worker(sys.argv[2], sys.argv[1], ops=[steps]).wait()
        """
    with (
        ferry.Master("127.0.0.1:0", heartbeat_interval=0.25, heartbeat_misses=32) as master,
        ferry.Client(master.address, timeout=60) as client,
        ferry.Worker("trainer/0", master.address, timeout=60) as trainer,
    ):
        doomed = programs.start(source, master.address, "data/0", fault)
        try:
            client.create_dataset("d", ["only"], "steps")
            consumer = trainer.consume(client.submit_job("d"))
            seen = [next(consumer)]
            programs.start(source, master.address, "data/1", "")
            seen += consumer
        finally:
            doomed.kill()
    assert [(e["index"], *e["data"][0]) for e in seen] == [(i, i) for i in range(4)]
    assert (seen[0]["by"], seen[3]["by"]) == ("data/0", "data/1")


def test_example_sees_each_sample_exactly_once(programs, isolated, tmp_path):
    # It restarts its master, whose port another test could take in between.
    program = EXAMPLES / "data_service.py"
    example = programs.launch(*isolated, sys.executable, program, tmp_path / "seen")
    output = programs.finish(example, quiet=False)
    for event in "killing data/0", "task:3 finished", "killing the master":
        assert event in output
    assert np.sort(np.loadtxt(tmp_path / "seen", int)).tolist() == [list(range(12_288))] * 2
