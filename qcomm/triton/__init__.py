"""The Triton backend: kernels for NVIDIA and AMD GPUs, and for Triton's interpreter."""

import torch
import triton

# Triton reads TRITON_INTERPRET as each kernel is defined, so a later change has no effect.
INTERPRETED: bool = triton.knobs.runtime.interpret


def device_types() -> tuple[str, ...]:
    """Return the device types that the kernels run on. Raises if Triton cannot use the GPU."""
    if INTERPRETED:
        return ("cuda", "cpu")
    if torch.cuda.is_available():
        # Starting Triton's driver builds a C module and links it to the GPU's driver library.
        triton.runtime.driver.active.get_current_target()
    return ("cuda",)
