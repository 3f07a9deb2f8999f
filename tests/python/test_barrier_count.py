"""Barriers that are told how many to wait for."""

import pytest
from conftest import assert_times_out, eventually

import tensorferry as ferry


@pytest.fixture
def waiting(master):
    """Returns once that many wait at the master."""
    client = ferry.Client(master.address)

    def at_barriers():
        return sum(wait.what.startswith("barrier") for wait in client.describe().waits)

    return lambda count: eventually(lambda: at_barriers() == count)


def test_it_waits_for_those_yet_to_join_and_its_name_serves_again(join, waiting):
    a = join("a/0")
    first = a.ibarrier("b", count=2)
    waiting(1)
    b = join("b/0")
    b.barrier("b", count=2)
    first.wait()
    a.barrier("b", count=1)
    ferry.wait([a.ibarrier("b"), b.ibarrier("b")])


def test_members_beyond_the_count_make_the_next_round(join, waiting):
    a, b, c = (join(f"a/{n}") for n in range(3))
    ferry.wait([a.ibarrier("b", count=2), b.ibarrier("b", count=2)])
    third = c.ibarrier("b", count=2)
    waiting(1)
    a.barrier("b", count=2)
    third.wait()


def test_caller_with_another_count_is_refused_and_the_rest_wait_on(pair, waiting):
    first = pair.a.ibarrier("b", count=2)
    waiting(1)
    for count, words in (3, "a count of 3"), (None, "no count"):
        with pytest.raises(ferry.InvalidArgument, match=f"{words}, but /job:a.* a count of 2"):
            pair.b.barrier("b", count=count)
    pair.b.barrier("b", count=2)
    first.wait()


@pytest.mark.parametrize("count", [0, -1, 100_001])
def test_count_out_of_range_is_refused(pair, count):
    with pytest.raises(ferry.InvalidArgument, match="count"):
        pair.a.barrier("b", count=count)


def test_timeout_says_who_is_missing_and_leaves_no_count_behind(pair):
    words = "1 of 4 have come; 2 more must join the session; still missing: /job:b"
    assert_times_out(lambda timeout: pair.a.barrier("b", count=4, timeout=timeout), words)
    eventually(lambda: passes_alone(pair.b))


def passes_alone(session):
    try:
        return session.barrier("b", count=1) is None
    except ferry.InvalidArgument:  # The master has yet to see the earlier call's deadline.
        return False


def test_with_a_job_only_its_members_count(join, waiting):
    a, other = join("a/0"), join("b/0")
    first = a.ibarrier("b", job="a", count=2)
    waiting(1)
    with pytest.raises(ferry.InvalidArgument, match="not of the job"):
        other.barrier("b", job="a", count=2)
    other.leave()
    join("a/1").barrier("b", job="a", count=2)
    first.wait()


def test_departure_fails_it_only_if_the_member_was_needed(join, waiting):
    a, b, c, spare = (join(f"a/{n}") for n in range(4))
    first = [each.ibarrier("b", count=3) for each in (a, b)]
    waiting(2)
    eventually(lambda: len(a.members()) == 4)
    spare.leave()
    eventually(lambda: len(a.members()) == 3)
    ferry.wait([*first, c.ibarrier("b", count=3)])

    needs_all = a.ibarrier("b", count=3)
    waiting(1)
    c.leave()
    with pytest.raises(ferry.Unavailable, match="task:2 left"):
        needs_all.wait()


def test_death_of_one_that_waits_fails_it_despite_spare_members(master, join, waiting, programs):
    a, late, _spare = (join(f"a/{n}") for n in range(3))
    doomed = programs.start(
        """
        import sys
        worker = ferry.Worker("b/0", sys.argv[1])
        worker.join("test").barrier("b", count=3, timeout=600)
        """,
        master.address,
    )
    waiting(1)
    first = a.ibarrier("b", count=3)
    waiting(2)
    doomed.kill()
    for wait in first.wait, lambda: late.barrier("b", count=3):
        with pytest.raises(ferry.Unavailable, match=r"/job:b.* died"):
            wait()
