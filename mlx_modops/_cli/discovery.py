"""Collects the records and layer samples from the samples.py of every op family."""

from importlib import import_module
from pathlib import Path

from mlx_modops import _ops
from mlx_modops._ops._shared.records import LayerSamples, OpRecord

# The order of the report. A family that is not listed follows these.
_ORDER = "conv deform_conv pooling resize sampling rearrange linear norm embedding attention loss"

_families = sorted(path.parent.name for path in Path(_ops.__file__).parent.glob("*/samples.py"))
_modules = [
    import_module(f"{_ops.__name__}.{family}.samples")
    for family in dict.fromkeys([*_ORDER.split(), *_families])
]
# By row of the `check` table.
FAMILIES: dict[str, list[OpRecord]] = dict(row for m in _modules for row in m.RECORDS.items())
RECORDS = {record.name: record for records in FAMILIES.values() for record in records}
LAYERS: LayerSamples = dict(layer for m in _modules for layer in getattr(m, "LAYERS", {}).items())
