"""Execute the PTX that Triton compiles for sm_90 on CPU tensors, and test the kernels with it.

Each thread is a lane of NumPy arrays, with a program counter of its own. The instructions follow
NVIDIA's PTX ISA. Where that leaves a result open, the executor is unkind: registers and shared
memory start as garbage, arithmetic drops a NaN's sign and payload, and approximate instructions
are off by a unit in the last place. These raise a `Fault`:

- an instruction or a modifier that is not in `instructions/`;
- an access that is misaligned, or touches a byte that is in no element of an argument;
- a data race: two threads touch a byte with no barrier between them, and one changes it,
  unless both do so with atomics whose scope holds them both;
- a barrier or a shuffle that some of its threads never reach, and a loop that never ends.

`parsing.py` reads the text, `machine.py` schedules the threads, `memory.py` checks their accesses,
and `launch.py` runs a grid. `docs/gpu.md` says what all this proves, and what it cannot.
"""
