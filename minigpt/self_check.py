"""The smoke test that `backend="auto"` runs before selecting a GPU. `minigpt check` runs the full case table."""

from dataclasses import replace

from minigpt.ops.backend import Backend


def find_first_mismatch(ops: Backend, reference: Backend) -> str | None:
    """Describe the first smoke case on which `ops` differs from `reference`, or return None."""
    from minigpt.parity.checker import check_parity
    from minigpt.parity.table import OPERATION_SPECS, SEQUENCE_SPECS

    for spec in [*OPERATION_SPECS.values(), *SEQUENCE_SPECS.values()]:
        normwise_spec = replace(spec, epsilons=None)  # a few extra roundings must not disable a GPU
        for case in spec.smoke:
            result = check_parity(ops, reference, normwise_spec, case)
            if not result.passed:
                return f"{spec.name} differs from the reference at {case}: {result.detail.splitlines()[0]}"
    return None


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
