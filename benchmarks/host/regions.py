"""What a region adds to a call that it passes on to torch, and to a layer that it names.

The group is a fake one, so that the call itself takes next to no time. Its rival is the same call
with qcomm's kernel switched off, as it is until a region is first entered.
"""

import contextlib
import functools
import warnings

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import qcomm
from benchmarks.host.clock import best, timer
from benchmarks.timing import print_table, verdict

MOST = 10  # µs


def main():
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    warnings.filterwarnings("ignore", ".*compressed nothing")
    small, large = torch.ones(4), torch.ones(1 << 14)
    region, all_reduce = qcomm.compress("rot6"), functools.partial(dist.all_reduce, large)
    cases = {
        "Outside any region": (contextlib.nullcontext(), all_reduce),
        "A small sum": (region, functools.partial(dist.all_reduce, small)),
        "A large maximum": (region, functools.partial(all_reduce, dist.ReduceOp.MAX)),
        "A broadcast": (region, functools.partial(dist.broadcast, large, 0)),
        "A send": (region, functools.partial(dist.isend, large, 1)),
        "A large sum that is no gradient": (region, all_reduce),
        "In exact()": (qcomm.exact(), all_reduce),
    }

    def enter():
        with region:
            pass

    def within(context, call):
        def seconds():
            with context():
                return timer(call, 200)()

        return seconds

    keys, timers, rows = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect), [], []
    switched_off = functools.partial(torch._C._ExcludeDispatchKeyGuard, keys)
    for context, call in cases.values():
        timers += within(switched_off, call), within(lambda context=context: context, call)
    entering, *times = (each * 1e6 for each in best([timer(enter, 200), *timers], "cpu"))
    for name, before, after in zip(cases, times[::2], times[1::2], strict=True):
        more = after - before
        rows.append([name, f"{before:.1f}", f"{more:.1f}", verdict(more <= MOST)])
    print(f"Calls that a region passes on. Entering and leaving one takes {entering:.1f} µs.\n")
    print_table(["Call", "µs", "More µs", f"At most {MOST}"], rows)
    _named_layer()


def _named_layer():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    x = torch.ones(1, 4, 32, requires_grad=True)

    def within(region):
        def seconds():
            with region:
                return timer(lambda: layer(x).sum().backward(), 20)()

        return seconds

    regions = qcomm.exact(), qcomm.compress("rot8"), qcomm.compress("rot8", layers=layer)
    times = [f"{each * 1e6:.0f}" for each in best(list(map(within, regions)), "cpu")]
    print("\nA tiny transformer layer, forward and backward, in µs.\n")
    print_table(["In no region", "In a region", "Named in layers="], [times])


if __name__ == "__main__":
    main()
