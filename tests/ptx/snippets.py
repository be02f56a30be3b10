"""Run a few lines of PTX as a kernel, to test the executor without Triton."""

import torch

from tests.ptx.launch import execute

_KERNEL = """
.visible .entry snippet(.param .u64 .ptr .global .align 1 snippet_param_0)
{{
    .reg .pred p, q;
    .reg .b16 h, h<4>;
    .reg .b32 r, r<4>, thread, block, shared_word;
    .reg .b64 d, buffer, word;
    ld.param.b64 buffer, [snippet_param_0];
    mov.u32 thread, %tid.x;
    mov.u32 block, %ctaid.x;
    mad.lo.u32 r, block, %ntid.x, thread;
    mad.wide.u32 word, r, 4, buffer;
    mov.b32 shared_word, global_smem;
    mad.lo.u32 shared_word, thread, 4, shared_word;
    {body}
    ret;
}}
"""


def run(body, buffer=None, threads=32, blocks=1):
    """Returns the buffer, which by default has an int32 for each thread, and its `Memory`.

    `buffer` points to its start, and `word` to this thread's int32. Likewise each thread of a block
    has four bytes of shared memory, at `shared_word`.
    """
    buffer = torch.full((threads * blocks,), -1, dtype=torch.int32) if buffer is None else buffer
    launch = execute(_KERNEL.format(body=body), [("*i32", buffer)], (blocks,), threads, 4 * threads)
    return buffer, launch.memory_of(buffer)


def each_r(body, **sizes):
    """What each thread leaves in the register `r`."""
    return run(f"{body} st.global.b32 [word], r;", **sizes)[0].tolist()
