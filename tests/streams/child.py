"""The process that runs over the stubs. It answers the requests of test_streams.py."""

import faulthandler
import importlib
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

from tests.streams import torch_kernels, triton_kernels


def serve(pipe):
    while True:
        module, name, case = pipe.recv()
        check = getattr(importlib.import_module(module), name)
        try:
            check() if case is None else check(check.cases[case])
        except Exception as error:
            pipe.send((traceback.format_exc(), isinstance(error, AssertionError)))
        else:
            pipe.send((None, True))


if __name__ == "__main__":
    faulthandler.enable()
    warnings.filterwarnings("error", "qcomm cannot load")
    torch_kernels.hide_recorder()  # before qcomm is imported
    triton_kernels.install()

    from devtools import stub_cuda
    from tests.streams.workloads import RANKS

    stub_cuda.be_rank_0(RANKS)
    serve(Connection(int(sys.argv[1])))
