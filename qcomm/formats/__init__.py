"""The records that define each wire format. docs/wire-formats.md specifies the bytes."""

from qcomm.formats.format import Format as Format
from qcomm.formats.format import round_up as round_up
from qcomm.formats.registry import cached_format as cached_format
from qcomm.formats.registry import format_names as format_names
from qcomm.formats.registry import format_with as format_with
from qcomm.formats.registry import get_format as get_format
from qcomm.formats.registry import keeping_zeros as keeping_zeros
from qcomm.formats.scales import RoundingMode as RoundingMode
from qcomm.formats.scales import as_rounding_mode as as_rounding_mode
from qcomm.formats.tables import FLOAT32_MAX as FLOAT32_MAX
