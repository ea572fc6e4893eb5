"""The options of `check` and `bench` that select operations and cases."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from minigpt.errors import MiniGPTError

if TYPE_CHECKING:
    from minigpt.testing import Case, OperationSpec

OpOption = Annotated[list[str] | None, typer.Option("--op", metavar="NAME", help="Only this operation. Repeatable.")]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="SIZES", help="Your own sizes for --op, such as 16,768,3072. Repeatable."),
]


def select_operations(names: list[str] | None, shapes: list[str] | None) -> tuple[list["OperationSpec"], list["Case"]]:
    """Return the specs of the operations in `names` (by default all), and a case for each entry of `shapes`."""
    from minigpt.parity.table import get_operation_spec
    from minigpt.testing import OPERATION_SPECS, case

    if shapes and not names:
        raise MiniGPTError("--shape needs --op, since each operation has its own sizes")
    operations = [get_operation_spec(name) for name in dict.fromkeys(names or OPERATION_SPECS)]
    cases = []
    for shape in shapes or []:
        if not re.fullmatch(r"[0-9]{1,10}([,x× ]+[0-9]{1,10})*", shape.strip()):
            raise MiniGPTError(f"--shape takes integers ({','.join(operations[0].size_names)}), not {shape!r}")
        cases.append(case(*map(int, re.findall(r"\d+", shape))))
        for operation in operations:
            operation.validate_shape(cases[-1].shape)
    return operations, cases
