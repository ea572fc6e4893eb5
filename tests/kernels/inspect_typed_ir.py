"""Compile every CPU kernel, and print the integer typing errors in Numba's typed IR as JSON.

test_integer_types.py runs this script with an empty kernel cache.
"""

import gc
import json
import operator

import numpy as np
from numba import types
from numba.core import ir, typed_passes

from minigpt_kernels.cpu import backend, limits  # noqa: F401  # importing them defines the kernels
from minigpt_kernels.cpu.jit import jit_function
from minigpt_kernels.cpu.routine import Routine

FLOAT_OPERATORS = operator.truediv, operator.itruediv
errors_by_function = {}


def list_scalar_types(numba_type):
    if isinstance(numba_type, types.BaseTuple):
        return [scalar for element in numba_type for scalar in list_scalar_types(element)]
    return [types.unliteral(numba_type)]


def list_operands(value):
    """Return the variables whose type `value` should preserve: the inputs of a copy, phi node, cast or operator."""
    if isinstance(value, ir.Var):
        return [[value]]
    if isinstance(value, ir.Expr) and value.op == "phi":
        return [[incoming] for incoming in value.incoming_values if isinstance(incoming, ir.Var)]
    if isinstance(value, ir.Expr) and value.op == "cast":
        return [[value.value]]
    if isinstance(value, ir.Expr) and value.op in ("binop", "inplace_binop") and value.fn not in FLOAT_OPERATORS:
        return [[value.lhs, value.rhs]]
    return []


def find_errors(function_ir, typemap):
    """Yield each integer-to-float promotion and each uint64, whose unification depends on the Python version."""
    for block in function_ir.blocks.values():
        for assignment in block.find_insts(ir.Assign):
            target_types = list_scalar_types(typemap[assignment.target.name])
            if types.uint64 in target_types:
                yield f"line {assignment.loc.line}: uint64"
            for operands in list_operands(assignment.value):
                operand_types = [list_scalar_types(typemap[operand.name]) for operand in operands]
                for target_type, *source_types in zip(target_types, *operand_types, strict=False):
                    from_integers = all(isinstance(source_type, types.Integer) for source_type in source_types)
                    if from_integers and isinstance(target_type, types.Float):
                        yield f"line {assignment.loc.line}: an integer became {target_type}"


def run_inspected_pass(self, state):
    changed = typed_passes.BaseTypeInference.run_pass(self, state)
    function = state.func_id.func
    if function.__module__.startswith(("minigpt_kernels", "__main__")):
        errors = errors_by_function.setdefault(f"{function.__module__}.{function.__name__}", set())
        errors.update(find_errors(state.func_ir, state.typemap))
    return changed


@jit_function
def add_unsigned_bytes(values):
    return values[0] + values[1]


@jit_function
def unify_integer_with_float(values):
    index = 0
    if values[0]:
        index = 0.5
    return index


if __name__ == "__main__":
    typed_passes.NopythonTypeInference.run_pass = run_inspected_pass
    for routine in [value for value in gc.get_objects() if issubclass(type(value), Routine)]:
        assert routine.address
    merges = backend.bpe_train(["low lower lowest"], 3)
    backend.bpe_encoder(np.arange(256, dtype=np.int32), merges)("slower")
    add_unsigned_bytes(np.ones(2, np.uint8))
    unify_integer_with_float(np.ones(2, np.uint8))
    print(json.dumps({name: sorted(errors) for name, errors in errors_by_function.items()}))
