"""Constants that all backends share. They are part of the wire formats, so they never change."""

import torch

FLOAT32_MAX = torch.finfo(torch.float32).max
TINY_RANGE = 1e-20  # int8 and fp8 add it to a group's range, so that they never divide by zero

# By (ebits, mbits): each MX4 index's magnitude, and the least value that rounds to indices 1 to 7.
MX4_MAGNITUDES = {(2, 1): (0, 0.5, 1, 1.5, 2, 3, 4, 6), (3, 0): (0, 0.25, 0.5, 1, 2, 4, 8, 16)}
MX4_THRESHOLDS = {
    (2, 1): (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5),
    (3, 0): (0.25, 0.375, 0.75, 1.5, 3, 6, 12),
}

# int4 and rot: the sign flips before rotating, and the peak below which a block is sent as zeros.
ROTATION_FLIPS = 0x5310D2A2
LEAST_PEAK = 2.0**-110

# The level of each int4 nibble, and the boundaries between levels.
INT4_LEVELS = (0, 14, 28, 42, 56, 72, 90, 108, 126, -114, -96, -78, -60, -44, -28, -14)
INT4_THRESHOLDS = (-105, -87, -69, -52, -36, -21, -7, 7, 21, 35, 49, 64, 81, 99, 117)

# By bits: rot's knee and peak, in steps. With this peak, Gaussian values keep their scale.
ROT_SHAPES = {2: (1, 2.375), 3: (2, 4.625), **{b: (5 << b - 4, 9 << b - 4) for b in range(4, 9)}}

# See ref/noise.py: 2**32 over the golden ratio, and the multipliers of MurmurHash3's mixer.
NOISE_STEP = 0x9E3779B9
NOISE_MIXERS = (0x85EBCA6B, 0xC2B2AE35)

# Under `keep_zeros`, an int8 step has 16 significant bits, so its product with a code is exact.
INT8_STEP_MASK = -(2**8)
INT8_LEAST_STEP = 2.0**-100
INT8_ALIGNED_SPAN = 2.0**126  # from this range up, moving `lo` outwards could overflow
