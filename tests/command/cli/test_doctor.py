"""`doctor`, on this host and on made-up ones."""

import json

import pytest
from network import Network, needs_namespaces, run


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


@pytest.fixture
def server(tmp_path):
    """Eight GPUs, each sharing a PCI switch with a card, over two NUMA nodes."""
    for i in range(8):
        bus = f"0000:{i + 1}"
        switch = tmp_path / f"sys/devices/pci{bus}0/{bus}0:01.0/{bus}1:00.0"
        gpu, card = switch / f"{bus}2:00.0/{bus}3:00.0", switch / f"{bus}2:01.0/{bus}4:00.0"
        write(gpu, vendor="0x10de", numa_node=i // 4, **{"class": "0x030200"})
        write(card, vendor="0x15b3", numa_node=i // 4, **{"class": "0x020700"})
        for device in gpu, card:
            link(tmp_path / "sys/bus/pci/devices" / device.name, device)
        port = tmp_path / f"sys/class/infiniband/made_up_{i}/ports/1"
        write(port, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", link_layer="InfiniBand")
        write(port, sm_lid="0x1")
        write(port / "gids", **{"0": f"fe80:0000:0000:0000:0002:c903:0000:000{i}"})
        write(port / "pkeys", **{"0": "0xffff"})
        link(port.parents[1] / "device", card)
        write(tmp_path / f"sys/class/infiniband_verbs/uverbs{i}", ibdev=f"made_up_{i}")
        write(tmp_path / "dev/infiniband", **{f"uverbs{i}": ""})
    write(tmp_path / "sys/module/nvidia", version="580.65")
    write(tmp_path / "sys/module/nvidia_peermem")
    return tmp_path


def examine(commands, *arguments, **options):
    result = commands.run("doctor", "--json", *arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    findings = {}
    for finding in json.loads(result.stdout)["findings"]:
        findings.setdefault(finding["topic"], []).append((finding["fact"], finding["remedy"]))
    return findings


def test_healthy_server(commands, server):
    findings = examine(commands, "--root", server)
    assert findings["RDMA"][5] == (
        "made_up_5:1 ACTIVE, 400 Gbit/s, InfiniBand, MTU unknown, NUMA node 1",
        None,
    )
    assert findings["GPU"] == [
        (f"0000:{i + 1}3:00.0, nearest to made_up_{i}:1 on the same PCI switch", None)
        for i in range(8)
    ]
    assert findings["GPUDirect"] == [("peermem", None)]


def test_each_problem_has_a_remedy(commands, server):
    write(server / "sys/class/infiniband/made_up_5/ports/1", state="1: DOWN")
    write(server / "sys/class/infiniband/made_up_6/ports/1", state="2: INIT")
    (server / "sys/module/nvidia_peermem").rmdir()
    findings = examine(commands, "--root", server)
    assert "cable" in findings["RDMA"][5][1]
    assert "subnet manager" in findings["RDMA"][6][1]
    assert findings["GPU"][5][0].endswith("made_up_4:1 on the same NUMA node")
    assert findings["GPU"][5][1]
    assert "nvidia_peermem" in findings["GPUDirect"][0][1]

    (server / "sys/module/nvidia/version").unlink()
    assert examine(commands, "--root", server)["GPU driver"] == [
        ("not loaded", "install NVIDIA's driver")
    ]


def test_efa_is_named(commands, tmp_path):
    card = tmp_path / "sys/class/infiniband/rdmap16s27"
    write(card / "device", vendor="0x1d0f")
    write(card / "ports/1", state="4: ACTIVE", rate="100 Gb/sec (4X EDR)", link_layer="Unknown")
    [(fact, remedy)] = examine(commands, "--root", tmp_path)["RDMA"]
    assert fact == "rdmap16s27:1 is an EFA, which has no reliable connections (RC)"
    assert "TCP" in remedy


@needs_namespaces
def test_routes_that_ucx_cannot_follow_matter_only_to_its_tcp(commands):
    with Network(1, rails=2) as network:
        ip = f"ip -n {network.hosts[0]}"
        run(f"{ip} address add 10.70.0.1/32 dev lo")
        run(f"{ip} route add 10.71.0.0/16 via 10.89.0.2")
        run(f"{ip} route add 10.70.0.0/16 table 7 nexthop via 10.89.0.2 nexthop via 10.89.1.2")
        assert "Route" not in examine(commands, **network.on(0))
        findings = examine(commands, env={"TENSORFERRY_BACKEND": "ucx-tcp"}, **network.on(0))
    expected = ["10.70.0.1 on lo"]
    if [int(part) for part in findings["UCX"][0][0].split(".")[:2]] >= [1, 20]:
        expected.insert(0, "10.70.0.0/16 is multipath, over rail0, rail1")
    assert [fact for fact, remedy in findings["Route"] if remedy] == expected


def test_paths_are_really_tried(commands):
    findings = examine(commands, env={"UCX_TLS": "^ib"})
    assert [fact.split(": ")[-1] for fact, _ in findings["Path"][:2]] == ["shm", "tcp"]
    findings = examine(commands, env={"UCX_TLS": "tcp"})
    assert "UCX_TLS=tcp leaves out sysv" in findings["Trial"][0][0]
    assert findings["Path"][0][0].endswith("tcp")
    assert commands.run("doctor", env={"UCX_TLS": "self"}).returncode == 1
