"""This host has no RDMA, where the call must succeed and do nothing. tests/rdma has the rest."""

from manual import stage

BEFORE = """
    Worker& worker = cluster.Start({.name = "trainer/0"});
    const int64_t size = 1024;
    float pool[size] = {};
"""
stage.command(stage.cpp("worker.Register", BEFORE, "Must(registered.status());")).finish()
