"""Profilers such as Proton follow kernels through Triton's launch hooks, replayed ones included."""

import pytest
import torch

import qcomm
from tests.streams.arguments import run
from tests.streams.test_streams import child  # noqa: F401
from tests.streams.workloads import FORMAT, SETTLING, values


def check_hooks_see_replayed_launches():
    from triton import knobs

    x, stream, seen = values(2**22), torch.cuda.Stream(), []

    def calls():
        with torch.cuda.stream(stream):
            qcomm.encode(x, FORMAT)  # from the cache of launches
            qcomm.all_reduce(x, format=FORMAT)  # from a tape

    def enter(launch):
        seen.append(("enter", launch.get()["name"], launch.get()["stream"]))

    def leave(launch):
        seen.append(("exit", launch.get()["name"], launch.get()["stream"]))

    for _ in range(SETTLING):
        run(calls)
    knobs.runtime.launch_enter_hook.add(enter)  # only now, as when a profile starts in mid-run
    knobs.runtime.launch_exit_hook.add(leave)
    try:
        replayed = run(calls)
    finally:
        knobs.runtime.launch_enter_hook.remove(enter)
        knobs.runtime.launch_exit_hook.remove(leave)
    assert not replayed.ordinary, "a launch was not a replay"
    launched = [name for name in replayed.names if not name.startswith("nccl")]
    assert len(launched) >= 4
    events = ("enter", "exit")
    assert seen == [(event, name, stream.cuda_stream) for name in launched for event in events]


def test_hooks_see_replayed_launches(child):  # noqa: F811
    if failure := child.run(__name__, check_hooks_see_replayed_launches.__name__, None):
        pytest.fail(failure, pytrace=False)
