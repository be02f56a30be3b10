"""A profile's counts, by the sockets; its report; and what it measures."""

import contextlib
import gc
import io
import json
import math
import pickle
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.comm.link import GlooLink, all_gather_single, reduce_scatter_single
from qcomm.interception import ledger, probes, rules, summary
from qcomm.interception.calls import Call
from tests.integrations.models import batch, fsdp_mesh, mlp
from tests.interception import wire
from tests.interception.jobs import in_backward

pytestmark = pytest.mark.on_cpu

N = 1 << 18


def _hooked_step(rank, world, wrap, compress, **options):
    model = wrap(mlp(2, 512))
    compress(model, "rot6", **options)
    return lambda: model(batch(rank, 0, 512)).sum().backward()


def _calls(rank, world):
    x, rows = torch.ones(N), torch.ones(world, N)
    sizes = [N // 8 * (1 + peer * rank) for peer in range(world)]
    ragged = torch.ones(sum(sizes))
    sparse = torch.ones(N // 4, 4).to_sparse(1)

    def shard(model):
        return fully_shard(model, mesh=fsdp_mesh(world))

    def message():
        return dist.send(x, 3) if rank == 0 else rank == 3 and dist.recv(x, 0)

    return {
        "all_reduce": lambda: dist.all_reduce(x),
        "sparse": lambda: dist.all_reduce(sparse.clone()),
        "reduce_scatter": lambda: reduce_scatter_single(x, rows.view(-1)),
        "reduce_scatter of a list": lambda: dist.reduce_scatter(x, list(rows)),
        "all_gather": lambda: all_gather_single(rows.view(-1), x),
        "all_gather of a list": lambda: dist.all_gather(list(rows), x),
        "all_to_all": lambda: dist.all_to_all_single(ragged.clone(), ragged, sizes, sizes),
        "broadcast": lambda: dist.broadcast(x, 1),
        "reduce": lambda: dist.reduce(x, 2),
        "gather": lambda: dist.gather(x, list(rows) if rank == 1 else None, 1),
        "scatter": lambda: dist.scatter(x, list(rows) if rank == 1 else None, 1),
        "send": message,
        "objects": lambda: dist.all_gather_object([None] * world, bytes(N)),
        "qcomm's": lambda: qcomm.all_reduce(rows, async_op=True, format="rot4").wait(),
        "the DDP hook": _hooked_step(rank, world, DistributedDataParallel, qcomm.compress_ddp),
        "the FSDP2 hook": _hooked_step(rank, world, shard, qcomm.compress_fsdp),
    }


def _counted(rank, world):
    found = {}
    for name, call in _calls(rank, world).items():
        call()
        with wire.counting() as counted, qcomm.profile(show=False, gbits=1) as traffic:
            call()
        found[name] = counted, traffic.to_dict()["nodes"]
    return found


@wire.needs_counters
@pytest.mark.parametrize("layout", ["aabb", "abcab"])
def test_each_collectives_bytes_are_the_sockets(ranks, layout):
    wrong = {}
    for name, (counted, nodes) in ranks(layout).run(_counted)[0].items():
        ours = {layout[node["ranks"][0]]: node["bytes_between_nodes"] for node in nodes}
        ours["all"] = sum(node["bytes"] for node in nodes)
        theirs = {**counted.leaving, "all": counted.total}
        # Barriers and gloo's headers take a few kilobytes, also from a node that sends nothing.
        if ours != pytest.approx(theirs, rel=0.05, abs=8000):
            wrong[name] = ours, theirs
    assert not wrong


@pytest.mark.parametrize(
    ("collective", "passes"),
    [("all_reduce", 2), ("reduce_scatter", 1), ("all_gather", 1), ("broadcast", 1)],
)
def test_nccl_passes_the_values_round_a_ring(collective, passes):
    call = Call(collective, None, [([torch.ones(800)], [torch.ones(800)])])
    assert ledger.bytes_sent(call, 3, 8, "nccl") == (passes * 2800, {})


def _report(rank, world):
    x, named = torch.ones(N), dist.new_group(group_desc="a\n\x1b[2Jb")
    with contextlib.redirect_stdout(io.StringIO()) as printed, qcomm.profile(gbits=1e6) as traffic:
        for _ in range(3):
            in_backward(lambda: dist.all_reduce(x))
        dist.all_reduce(x)
        dist.all_reduce(x[:9])
        dist.all_reduce(x, dist.ReduceOp.MAX, named)
        dist.all_reduce(x.long())
        dist.broadcast(x, 0)
        with qcomm.compress("rot6"):
            in_backward(lambda: dist.all_reduce(x.bfloat16()))
            with qcomm.exact():
                dist.all_reduce(x.half())
    return printed.getvalue(), str(traffic), traffic.to_dict()


def test_the_report_says_what_becomes_of_each_call(ranks):
    (printed, text, report), (silent, _, other), *_ = ranks("aabb").run(_report)
    assert (printed, silent) == (text + "\n", "")
    assert report["nodes"] == other["nodes"]
    assert json.loads(json.dumps(report)) == report
    rows = {(row["dtype"], row["status"], row["note"]): row for row in report["rows"]}
    assert set(rows) == {
        ("float32", "could", "by a region"),
        ("float32", "exact", "fewer values than min_numel"),
        ("float32", "exact", "neither SUM nor AVG"),
        ("int64", "exact", "not fp32, bf16 or fp16"),
        ("float32", "exact", 'also= lacks "broadcast"'),
        ("float32", "exact", rules.UNKNOWN),
        ("bfloat16", "compressed", "by a region, as rot6"),
        ("float16", "exact", "inside exact()"),
    }
    ring = 3 * 2 * 4 * N * 3 // 4  # three calls, twice round, from each rank
    row = rows["float32", "could", "by a region"]
    assert (row["calls"], row["bytes"], row["bytes_between_nodes"]) == (3, 2 * ring, ring)
    assert row["group"] == "world: 4 ranks on 2 nodes"
    assert "a\\n\\x1b[2Jb: 4 ranks" in text
    assert "\x1b" not in text
    assert f"{ring // 3:,} bytes between nodes are not known to be gradients" in text
    assert "The link was given as 1e+06." in text
    assert report["reached_gbits"] == report["bytes_between_nodes"] * 8 / 1e9 / report["seconds"]
    assert text.endswith("compression will not pay.")


def _on_slow_links(rank, world):
    """Bytes take as long as at 0.1 Gbit/s between nodes, and at 0.4 from a rank to its node."""

    def slowly(link, inbox, outbox):
        time.sleep(2 * outbox.nbytes / 2 * 8 / 0.1e9)  # two carriers send half of theirs
        return all_to_all(link, inbox, outbox)

    def gather_slowly(link, rows):
        time.sleep(2 * rows.nbytes / 2 * 8 / 0.4e9)  # for the sum too, which sends as much
        return all_gather(link, rows)

    all_to_all, all_gather = GlooLink.all_to_all, GlooLink.all_gather
    model = DistributedDataParallel(mlp(1, 512))
    with (
        mock.patch.multiple(GlooLink, all_to_all=slowly, all_gather=gather_slowly),
        qcomm.profile(show=False) as traffic,
    ):
        model(batch(rank, 0, 512)).sum().backward()
        time.sleep(0.5)
    return traffic, str(traffic)


def test_it_measures_the_links_that_it_is_not_given(ranks):
    (traffic, text), *others = ranks("aabb").run(_on_slow_links)
    estimate = traffic.estimate()
    for other, _ in others:
        assert other.estimate() == estimate
    # Loopback's own time only slows the links.
    assert 0.06 < estimate.gbits <= 0.1 / 0.95
    assert 0.24 < estimate.intranode_gbits <= 0.4
    assert f"The link was measured at {estimate.gbits:.3g}." in text
    assert f"and {estimate.intranode_gbits:.3g} inside it" in text
    assert estimate.lines == ("qcomm.compress_ddp(model)",)

    # Each rank sends its neighbour half of the gradients in fp32, and half of them in rot5.
    bits = 513 * 512 * (32 + 5.25) / 2
    slow, fast = (traffic.estimate(gbits=0.1, intranode_gbits=each) for each in (0.15, 1.5))
    assert slow.seconds_after - fast.seconds_after == pytest.approx(bits / 0.15e9 - bits / 1.5e9)
    assert slow.intranode_gbits == 0.15
    assert traffic.estimate(gbits=10, intranode_gbits=0.03).limit == "intranode"


def _inside(rank, world):
    small_probe = mock.patch.object(probes, "_MAX_PROBE_BYTES", 1 << 18)
    with small_probe, qcomm.profile(show=False) as traffic:
        in_backward(lambda: dist.all_reduce(torch.ones(60_000)))
    rows = {node.ranks[0]: node.rows[0] for node in traffic._results()}
    found = [(rows[first].ranks_on_node, rows[first].intranode_bytes) for first in sorted(rows)]
    return found, traffic._intranode_gbits


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        pytest.param("ab", [(1, 0), (1, 0)], id="no-links-inside"),
        pytest.param("aabb", [(2, 360_000), (2, 360_000)], id="a-ring-passes-3/4-twice"),
        pytest.param("abcab", [(2, 0), (2, 0), (1, 0)], id="every-hop-leaves-its-node"),
    ],
)
def test_it_counts_and_measures_inside_nodes_of_any_size(ranks, layout, expected):
    (found, gbits), *others = ranks(layout).run(_inside)
    assert found == expected
    assert all(each == (found, gbits) for each in others)
    assert gbits is None if layout == "ab" else 0 < gbits < math.inf


@pytest.mark.parametrize(
    ("speed", "error"),
    [("fast", TypeError), (True, TypeError), (0, ValueError), (math.nan, ValueError)],
)
def test_a_speed_inside_nodes_must_be_a_positive_number(speed, error):
    with pytest.raises(error, match=f"^intranode_gbits.*{speed}"):
        qcomm.profile().estimate(intranode_gbits=speed)


def _verdict(rank, world):
    # Loopback is so fast that the link's probe grows to its limit.
    small_probe = mock.patch.object(probes, "_MAX_PROBE_BYTES", 1 << 20)
    with small_probe, qcomm.profile(show=False) as traffic:
        dist.all_reduce(torch.ones(N))
    return str(traffic).splitlines()[-1]


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("aa", "Compression will not pay: no bytes leave a node."),
        ("aabb", "More compression will not pay: no other gradients leave a node"),
    ],
)
def test_it_says_when_there_is_nothing_to_gain(ranks, layout, reason):
    assert ranks(layout).run(_verdict)[0].startswith(reason)


def _growth(rank, world):
    """Not by tracemalloc, which in Python 3.11 is unsafe beside gloo's threads."""

    def calls(sizes):
        for size in sizes:
            dist.all_to_all_single(torch.empty(2 * size), torch.ones(2 * size))
            with qcomm.compress("int8", min_numel=0):
                in_backward(lambda: dist.all_reduce(torch.ones(64)))
        sys._clear_type_cache()  # which keeps the names that pybind11 looks up
        gc.collect()  # which also empties Python's free lists
        return sys.getallocatedblocks(), len(pickle.dumps(traffic._ledger.entries))

    store = dist.group.WORLD.get_group_store()
    with qcomm.profile(show=False) as traffic:
        before, after = calls(range(1, 50)), calls(range(50, 350))
    dist.barrier()
    prefix = f"qcomm/profile/{summary._profile_counts[dist.group.WORLD]}"
    assert not any(store.check([f"{prefix}/{key}"]) for key in ("rows", "rows 0", "node 1"))
    return [late - early for early, late in zip(before, after, strict=True)]


def test_its_memory_does_not_grow(ranks):
    for blocks, ledger_bytes in ranks("aa").run(_growth):  # in 600 calls
        assert blocks < 100
        assert ledger_bytes < 100


def _misuse(rank, world):
    with contextlib.suppress(KeyError), qcomm.profile() as traffic:
        with pytest.raises(RuntimeError, match="after its `with` block"):
            traffic.to_dict()
        with pytest.raises(RuntimeError, match="running already"):
            traffic.__enter__()
        raise KeyError  # which waits for no other rank
    assert "no results" in str(traffic)
    impatient = mock.patch.object(summary, "_ENTRY_TIMEOUT", timedelta(seconds=0.2))
    if rank == 0:
        with (
            impatient,
            pytest.raises(RuntimeError, match=r"ranks \[1, 2\] have not entered"),
            traffic,
        ):
            pass


def test_misuse_gets_an_error(ranks):
    ranks(3).run(_misuse)
