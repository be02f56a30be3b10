"""Give what has moved its released `__module__` back. `__init__.py` imports this for the effect.

A re-export lets pickle find an old name. But `torch.load(weights_only=True)` compares that name
with the `__module__` of each object that the program has allowed, and would refuse the file.
"""

from qcomm import formats, mx, quantize_comm, quantize_utils, split_embedding_configs
from qcomm.quantize import schemes

_RELEASED_IN = {
    formats: ["Format", "RoundingMode", "get_format"],
    mx: ["dequantize_mx", "quantize_mx"],
    quantize_comm: ["QuantizedCommCodec"],
    quantize_utils: [name for name in quantize_utils.__all__ if name != "RoundingMode"],
    schemes: ["Fp8", "Int8", "Mx4", "QuantizationContext", "Rowwise", "Scheme"],
    split_embedding_configs: ["SparseType"],
}

for _module, _names in _RELEASED_IN.items():
    for _name in _names:
        getattr(_module, _name).__module__ = _module.__name__
