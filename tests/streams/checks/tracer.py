"""Planted faults, which the other checks rely on being caught."""

import ctypes

import torch

import qcomm
from tests.streams import log, triton_kernels
from tests.streams.trace import watch
from tests.streams.workloads import (
    CALLS,
    FORMAT,
    SETTLING,
    SMALL,
    cases,
    ddp_step,
    reuse_memory,
    values,
)

# CUDA's errors
UNSUPPORTED, INVALIDATED, UNJOINED, ISOLATION, IMPLICIT, CAPTURED_EVENT = (
    900,
    901,
    904,
    905,
    906,
    907,
)


def check_a_missing_wait_is_a_race():
    x = values(SMALL)
    qcomm.all_reduce(x, format=FORMAT)
    with watch() as trace:
        work = qcomm.all_reduce(x, format=FORMAT, async_op=True)
        x.add_(1)
        work.wait()
    racing = {first.name for first, second in trace.races if second.name == "aten::add_.Tensor"}
    assert {"encode_kernel", "decode_kernel"} <= racing, trace.races


def check_reusing_memory_that_another_stream_reads_is_a_race():
    side = torch.cuda.Stream()
    for told in (True, False):
        torch.cuda.empty_cache()
        x = values(SMALL)
        with watch() as trace:
            with torch.cuda.stream(side):
                qcomm.encode(x, FORMAT)
            if told:
                x.record_stream(side)
            del x
            reuse_memory([SMALL])
        assert bool(trace.races) != told, trace.races


def check_a_host_sync_is_counted():
    with watch(expect_triton=False) as trace:
        values(1).item()
    assert trace.host_syncs == 1, trace.host_syncs


def check_a_kernel_reads_its_input_and_writes_its_output():
    x, out = values(SMALL, offset=4), values(qcomm.encoded_size(SMALL, FORMAT), dtype=torch.uint8)
    with watch() as trace:
        qcomm.encode(x, FORMAT, out=out)
    (launch,) = trace.launches
    assert launch.reads == [(x.data_ptr(), x.nbytes)], launch.reads
    assert launch.writes == [(out.data_ptr(), out.nbytes)], launch.writes


def check_a_pointer_to_freed_memory_dangles():
    from tests.streams.planted import fill

    x = values(SMALL)
    address = x.data_ptr()
    compiled = fill[(1,)](x)
    del x
    with watch() as trace:
        compiled[(1, 1, 1)](address)
    assert trace.dangling == ["%out of fill"], trace.dangling


@cases(
    {
        "ddp": lambda: (ddp_step(), []),
        **{name: CALLS[name] for name in ("encode", "layer-norm", "all_reduce")},
    }
)
def check_watching_leaves_kept_launches_in_use(make_call):
    call, _ = make_call()
    ordinary = []
    for torch_too in (False, True):
        with watch(torch_too=torch_too):
            for _ in range(SETTLING + 2):
                before = triton_kernels.counts["ordinary"]
                call()
        ordinary.append(triton_kernels.counts["ordinary"] - before)
    assert ordinary[0] == ordinary[1], ordinary


def fork(x, side, *, join):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
    if join:
        torch.cuda.current_stream().wait_stream(side)


def on_the_legacy_stream(x, side):
    with torch.cuda.stream(torch.cuda.default_stream()):
        x.add_(1)


def copy_pageable_memory(x, side):
    """Through CUDA itself, since torch refuses this first."""
    host, to_device = torch.ones(4), 1
    arguments = (
        x.data_ptr(),
        host.data_ptr(),
        16,
        to_device,
        torch.cuda.current_stream().cuda_stream,
    )
    log.stubs.cudaMemcpyAsync(*map(ctypes.c_uint64, arguments))


def wait_for_earlier_work(x, side):
    torch.cuda.current_stream().wait_stream(side)


@cases(
    {
        "nothing-for-a-joined-stream": (lambda x, side: fork(x, side, join=True), None),
        "an-unjoined-stream": (lambda x, side: fork(x, side, join=False), UNJOINED),
        "a-device-sync": (lambda x, side: torch.cuda.synchronize(), UNSUPPORTED),
        "a-stream-sync": (lambda x, side: torch.cuda.current_stream().synchronize(), UNSUPPORTED),
        "a-query-of-another-stream": (lambda x, side: side.query(), UNSUPPORTED),
        "a-query-of-an-earlier-event": (lambda x, side: side.record_event().query(), UNSUPPORTED),
        "a-query-of-a-captured-event": (
            lambda x, side: torch.cuda.current_stream().record_event().query(),
            CAPTURED_EVENT,
        ),
        "a-pageable-copy": (copy_pageable_memory, UNSUPPORTED),
        "the-legacy-stream": (on_the_legacy_stream, IMPLICIT),
        "a-wait-for-uncaptured-work": (wait_for_earlier_work, ISOLATION),
    }
)
def check_capture_refuses(case):
    """The capture is CUDA's own, since a failed `torch.cuda.graph` leaves torch unusable."""
    fault, error = case
    x, stream, side = values(4), torch.cuda.Stream(), torch.cuda.Stream()
    handle = ctypes.c_void_p(stream.cuda_stream)
    with torch.cuda.stream(stream), watch(expect_triton=False, torch_too=False) as trace:
        log.stubs.cudaStreamBeginCapture(handle, 0)
        x.add_(1)
        try:
            fault(x, side)
        except RuntimeError:
            assert error, "nothing was forbidden"
        finally:
            ended = log.stubs.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
            log.stubs.cudaGetLastError()
    assert [code for _, code in trace.refused][:1] == ([error] if error else []), trace.refused
    assert ended == {None: 0, UNJOINED: UNJOINED}.get(error, INVALIDATED), ended
