"""Some blocks of a launch: their registers, and which of their threads run next."""

import re

import numpy as np

from tests.ptx import instructions
from tests.ptx.instructions.table import TYPES, bits_of
from tests.ptx.memory import WARP, Fault, Memory, Threads

BUFFER_BITS = 40  # buffer n lies at (n + 1) << 40, so a stray address finds no other
MOST_STEPS = 10**6

_SHARED_BASE = 1024
_GARBAGE = 0xA5C3_96E1_7FB4_D287
_EXITED = 2**30


class Machine:
    """A thread is a lane of each array. The lanes with the lowest program counter run first."""

    def __init__(self, program, parameters, buffers, grid, blocks, block_size, shared_bytes):
        self.program, self.parameters, self.buffers = program, parameters, buffers
        self.block_size = block_size
        self.lanes = np.arange(len(blocks) * block_size)
        self.active = np.ones(len(self.lanes), bool)
        self.time = 0
        self.synced = {scope: np.zeros(len(self.lanes), np.int32) for scope in ("warp", "block")}
        self._everyone = True  # is active
        self._numbers = (self.lanes + blocks.start * block_size).astype(np.int32)
        self._pc = np.zeros_like(self.lanes)
        self._handlers = [instructions.find(each.opcode) for each in program.code]
        garbage = np.full(len(blocks) * shared_bytes, 0xA5, np.uint8)
        self._shared = Memory("shared", garbage, _SHARED_BASE, len(blocks))

        special = {"%tid.x": self.lanes % block_size, "%ntid.x": block_size}
        special |= {"%laneid": self.lanes % WARP, "global_smem": _SHARED_BASE}
        places = np.unravel_index(self._numbers // block_size, grid, order="F")
        for axis, place, size in zip("xyz", places, grid, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": size}
        self._registers = {name: self.spread(value, "u32") for name, value in special.items()}

    def run(self):
        joins = set(self.program.labels.values())
        while (self._pc != _EXITED).any():
            pc, present = self._schedule()
            pauses = False
            while not pauses:  # up to where other lanes may join these, or leave them
                jumps = self.program.code[pc].opcode.startswith(("bra", "ret"))
                pauses = jumps or pc + 1 in joins or self._handlers[pc + 1].gathers
                if pauses:
                    self._pc[present] = pc + 1
                self._step(pc, present)
                pc += 1
            if self.time > MOST_STEPS:
                raise Fault(f"{self.program.name} has not ended after {MOST_STEPS} instructions")

    def _schedule(self):
        """The first instruction that some lanes can execute, and those lanes."""
        exited = self._pc == _EXITED
        for pc in np.unique(self._pc[~exited]):
            present, gathers = self._pc == pc, self._handlers[pc].gathers
            if gathers:
                width = WARP if gathers == "warp" else self.block_size
                present &= (present | exited).reshape(-1, width).all(1).repeat(width)
            if present.any():
                return int(pc), present
        raise Fault(f"deadlock: the threads of {self.program.name} wait at different barriers")

    def _step(self, pc, present):
        (text, guard, _, operands), handler = self.program.code[pc], self._handlers[pc]
        self.time += 1
        try:
            active = present if guard is None else present & self.get(guard, "pred")
            if active is not self.active:
                self.active, self._everyone = active, active.all()
            if guard is None or active.any():
                handler.function(self, handler.parts, *operands)
        except Fault as fault:
            raise Fault(f"{fault}, at `{text}` in {self.program.name}") from None

    def jump(self, label):
        """Send the active lanes to a label, or with None out of the kernel."""
        self._pc[self.active] = _EXITED if label is None else self.program.labels[label]

    def spread(self, value, kind):
        return np.broadcast_to(value, self.lanes.shape).astype(TYPES[kind])

    def get(self, operand, kind):
        """An operand as a type. A wider register gives its low bits."""
        if operand[0] == "!":
            return ~self.get(operand[1:], kind)
        bits = self._registers.get(operand)
        if bits is None:
            bits = self._registers[operand] = self._initial(operand)
        dtype = TYPES[kind]
        if bits.itemsize != dtype.itemsize:
            bits = bits.astype(dtype if kind == "pred" else f"u{dtype.itemsize}")
        return bits.view(dtype)

    def _initial(self, operand):
        if operand in self.program.registers:
            return self.spread(np.uint64(_GARBAGE), self.program.registers[operand])
        if re.fullmatch(r"0[fd][0-9A-F]+", operand):
            return self.spread(np.uint64(int(operand[2:], 16)), "u64")
        if re.fullmatch(r"-?(0|[1-9]\d*|0x[0-9A-Fa-f]+)U?", operand):
            return self.spread(np.uint64(int(operand.rstrip("U"), 0) % 2**64), "u64")
        raise Fault(f"unknown operand {operand}")

    def put(self, operand, value):
        """Set the active lanes of a register. A wider one is extended as the value's type says."""
        if operand == "_":
            return
        kind = self.program.registers.get(operand)
        if kind is None:
            raise Fault(f"unknown operand {operand}")
        bits = (bits_of(value) if value.dtype.kind == "f" else value).astype(TYPES[kind])
        if not self._everyone:
            bits = np.where(self.active, bits, self.get(operand, kind))
        self._registers[operand] = bits

    def address(self, operand):
        """`[base+offset]`, which wraps at the width of its base."""
        base, _, offset = operand[1:-1].partition("+")
        wide = self.program.registers.get(base, "").endswith("64")
        address = self.get(base, "s64" if wide else "s32")
        return (address + address.dtype.type(int(offset or "0", 0))).astype(np.int64)

    def load(self, space, address, size):
        """[lanes, size] bytes, of which the active lanes' are loaded."""
        memory, threads, address = self._access(space, address)
        rows = np.zeros((len(self.lanes), size), np.uint8)
        rows[self.active] = memory.load(threads, address, size)
        return rows

    def store(self, space, address, rows):
        memory, threads, address = self._access(space, address)
        memory.store(threads, address, rows[self.active])

    def update(self, address, operation, values, scope):
        """Apply an atomic operation to global memory, and return what each active lane found."""
        memory, threads, address = self._access("global", address)
        found = np.zeros_like(values)
        found[self.active] = memory.update(threads, address, operation, values[self.active], scope)
        return found

    def _access(self, space, address):
        numbers, address, *synced = (
            array[self.active][:, None] for array in (self._numbers, address, *self.synced.values())
        )
        threads = Threads(numbers, self.block_size, self.time, *synced)
        if space == "shared":
            return self._shared, threads, address
        # Addresses just before a buffer count as its own, and it refuses them.
        buffer = (address + (1 << BUFFER_BITS - 1) >> BUFFER_BITS) - 1
        known = (buffer >= 0) & (buffer < len(self.buffers))
        threads.require(known, "a global access out of bounds")
        return self.buffers[buffer[0, 0]], threads, address
