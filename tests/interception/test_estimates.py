"""The profile's estimate, by worked examples. The machines are data, so no kernel or link runs."""

import pytest

import qcomm
from qcomm.interception.estimates import estimate
from qcomm.interception.stages import Machine
from qcomm.interception.summary import Node, Row

ROT6 = qcomm.get_format("rot6")  # 6.25 bits
NVLINK, PCIE = 360, 20  # GB/s from each GPU


def machine(network, intranode=None, *, on_cpu=False, host=None, round_trip=0.0):
    """`network` and `intranode` are GB/s of payload."""
    return Machine(
        on_cpu, network * 8 / 0.95, intranode and intranode * 8, host, lambda _: round_trip
    )


def row(collective, wrapper, dtype, **figures):
    leaving = figures.pop("leaving")
    labels = collective, "", dtype, "could", wrapper, True
    return Row(*labels, bytes=0, bytes_between_nodes=leaving, link_bytes=leaving, **figures)


def ddp_on_gpus(calls=1, seconds=1.0):
    """Two nodes of 8 all-reduce 160 MB of bf16. A ring passes 15/8 of that from each GPU."""
    sizes = {"leaving": 160e6, "intranode_bytes": 300e6, "values": 80e6, "link_values": 80e6}
    sums = row("all_reduce", "DDP", "bfloat16", calls=calls, ranks_on_node=8, **sizes)
    return [Node(list(range(8)), seconds, seconds, [sums])]


@pytest.mark.parametrize(
    ("seconds", "idle", "before", "after"),
    [
        pytest.param(3, 2, 3, 1.5, id="it-waits-for-all"),
        pytest.param(3, 0.4, 3, 2.7, id="most-is-hidden"),
        pytest.param(3, 0, 3, 3, id="all-is-hidden"),
        pytest.param(9, 8, 9, 7.5, id="it-waits-for-other-things"),
        pytest.param(1.25, 0.25, 3, 1.5, id="it-ran-on-a-faster-link"),
    ],
)
def test_the_estimate_shortens_only_the_wait(seconds, idle, before, after):
    """The link needs 2 s for these bytes, and a quarter of that in 8 bits."""
    sums = row("all_reduce", "", "float32", calls=0, leaving=2e9, link_values=0.5e9, values=0)
    eight_bits = qcomm.get_format("fp8", group_size=2**15)
    found = estimate([Node([0], seconds, idle, [sums])], eight_bits, machine(1, on_cpu=True), "")
    assert (found.seconds_before, found.seconds_after) == pytest.approx((before, after), rel=1e-3)
    assert found.pays == (after < before)
    assert ("will not pay" in str(found)) != found.pays


# In rot6, 62.5 MB cross the network, and each GPU sends its node 7/8 * (160 + 62.5) = 194.6875 MB.
# The kernels make 1/8 + 1/2 + 1 = 1.625 round trips of 80 million values: 130 million in all.
@pytest.mark.parametrize(
    ("gpus", "calls", "plain_ms", "compressed_ms", "limit"),
    [
        pytest.param(machine(2.5, NVLINK), 1, 64, 25, "network", id="nvlink-slow-network"),
        pytest.param(machine(2.5, PCIE), 1, 64, 25, "network", id="pcie-slow-network"),
        pytest.param(machine(10, PCIE), 1, 16, 9.734375, "intranode", id="pcie-limits-only-qcomm"),
        pytest.param(machine(50, PCIE), 1, 15, 9.734375, "intranode", id="pcie-limits-both"),
        pytest.param(machine(400, NVLINK), 1, 5 / 6, 0.5408, "intranode", id="eight-nics"),
        pytest.param(machine(400, NVLINK), 6, 5 / 6, 1.8, "host", id="eight-nics-and-buckets"),
        pytest.param(machine(10, NVLINK), 160, 16, 48, "host", id="small-buckets"),
        pytest.param(machine(10, NVLINK, host=5e-5), 160, 16, 8, "host", id="a-fast-host"),
        pytest.param(machine(50, NVLINK, round_trip=3e-11), 1, 3.2, 3.9, "kernels", id="slow-gpu"),
    ],
)
def test_on_gpus_a_call_takes_its_slowest_stage(gpus, calls, plain_ms, compressed_ms, limit):
    """The step computes for a millisecond, and waits for all of its all-reduces."""
    found = estimate(ddp_on_gpus(calls, (1 + plain_ms) / 1e3), ROT6, gpus, "")
    assert found.seconds_before * 1e3 == pytest.approx(1 + plain_ms)
    assert found.seconds_after * 1e3 == pytest.approx(1 + compressed_ms, rel=1e-4)
    assert (found.limit, found.pays) == (limit, compressed_ms < plain_ms)
    assert ("not by the network" in str(found)) == (limit != "network")


def test_the_verdict_names_the_limit_and_reads_as_an_estimate():
    assert str(estimate(ddp_on_gpus(6, 0.01), ROT6, machine(380, NVLINK), "")).splitlines() == [
        "2.56 times fewer bytes than plain bf16 at its best would leave a node with:",
        '    qcomm.compress_ddp(model, "rot6")',
        "Those calls would be limited by the host's time for each, not by the network. "
        "Larger buckets would help.",
        "By estimate, at 3,200 Gbit/s for each node and 2,880 inside it, 0.01 s would become "
        "0.011 s: compression will not pay.",
    ]


def test_a_nodes_links_can_turn_the_verdict():
    """Of a step of 140 ms, 16 - 6.25 would be saved on the network, but 16 - 9.73 on PCIe."""
    unknown, pcie = (
        estimate(ddp_on_gpus(seconds=0.14), ROT6, machine(10, each), "") for each in (None, PCIE)
    )
    assert unknown.speedup == pytest.approx(140 / 130.25)
    assert "the links inside a node were not measured" in str(unknown)
    assert pcie.speedup == pytest.approx(140 / 133.734375)
    assert "limited by the links inside each node" in str(pcie)
    assert (unknown.pays, pcie.pays) == (True, False)


def test_slower_links_inside_than_the_job_ran_on_lengthen_it():
    """A step of 10 ms cannot have held the 15 ms that PCIe needs."""
    found = estimate(ddp_on_gpus(seconds=0.01), ROT6, machine(50, PCIE), "")
    assert (found.seconds_before, found.seconds_after) == pytest.approx((0.025, 0.019734375))
    assert "the job ran on a faster link" in found.caveat


@pytest.mark.parametrize(
    ("other", "plain_ms", "compressed_ms", "pays"),
    [
        pytest.param(machine(10, NVLINK), 16, 6.25, True, id="the-same"),
        pytest.param(machine(2.5, NVLINK), 64, 25, True, id="slower"),
        pytest.param(machine(400, NVLINK), 5 / 6, 1.8, False, id="faster"),
    ],
)
def test_other_links_replace_the_measured_ones(other, plain_ms, compressed_ms, pays):
    """The job computed for 4 ms, and waited 16 ms for a network of 10 GB/s."""
    found = estimate(ddp_on_gpus(6, 0.02), ROT6, other, "", ran_on=machine(10, NVLINK))
    assert found.seconds_before * 1e3 == pytest.approx(4 + plain_ms)
    assert found.seconds_after * 1e3 == pytest.approx(4 + compressed_ms)
    assert found.pays == pays
    assert ("ran on a faster link" in found.caveat) == (plain_ms > 16)


def test_fsdp_gathers_whole_weights_inside_a_node():
    """Each collective takes 150 MB round a ring, and compressed, 7/8 of 160 MB round a node."""
    sizes = {"leaving": 150e6, "intranode_bytes": 150e6, "values": 80e6, "link_values": 40e6}
    rows = [
        row(collective, "FSDP2", "bfloat16", calls=1, ranks_on_node=8, **sizes)
        for collective in ("reduce_scatter", "all_gather")
    ]
    found = estimate([Node(list(range(8)), 0.025, 0.025, rows)], ROT6, machine(50, PCIE), "")
    assert found.bytes_after == 40e6 * (6.25 + 3.5) / 8
    assert found.seconds_after == pytest.approx(0.025 - 2 * 0.0075 + 2 * 0.007)
    assert (found.limit, found.pays) == ("intranode", False)


@pytest.mark.parametrize(
    ("intranode", "node_seconds", "limit"), [(1, 0.19125, "network"), (0.05, 3.825, "intranode")]
)
def test_on_cpus_a_node_sums_in_fp32_and_nothing_hides_that(intranode, node_seconds, limit):
    """Two nodes of 2 all-reduce 160 MB of bf16, of which gloo sends 240 MB over a link: 2.4 s.

    In rot6 the network takes 0.625 s, and each rank sends its neighbour (320 + 62.5) / 2 MB. The
    kernels make 1/2 + 1/2 + 1 round trips, in 0.16 s, and ten calls take the host 0.005 s.
    """
    sizes = {"leaving": 240e6, "intranode_bytes": 240e6, "values": 80e6, "link_values": 80e6}
    sums = row("all_reduce", "DDP", "bfloat16", calls=10, ranks_on_node=2, **sizes)
    cpus = machine(0.1, intranode, on_cpu=True, round_trip=1e-9)
    found = estimate([Node([0, 1], 3, 2.5, [sums])], ROT6, cpus, "")
    assert found.seconds_after == pytest.approx(0.6 + 0.625 + node_seconds + 0.16 + 0.005)
    assert (found.seconds_before, found.limit, found.caveat) == (3, limit, "")
    assert found.pays == (limit == "network")
