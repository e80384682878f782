"""The package's op records, joined with their public functions and PyTorch oracles."""

from dataclasses import dataclass

from mlx_modops import functional
from mlx_modops._cli.discovery import RECORDS
from mlx_modops._ops._shared.records import OpRecord
from tests.registry.oracles import get_oracle


class Op(OpRecord):
    @property
    def function(self):
        return getattr(functional, self.name)

    @property
    def oracle(self):
        return get_oracle(self.name)


@dataclass(frozen=True, eq=False)
class Case:
    op: Op
    name: str
    arguments: dict

    def __str__(self):
        return f"{self.op.name}-{self.name}"


OPS = {name: Op(**vars(record)) for name, record in RECORDS.items() if not record.list_argument}
CASES = [Case(op, *sample) for op in OPS.values() for sample in op.samples.items()]
FIRST_CASES = [next(case for case in CASES if case.op is op) for op in OPS.values()]
