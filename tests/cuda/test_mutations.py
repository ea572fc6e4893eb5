"""Mutation tests of the emulator: insert one bug into a kernel, and check that a parity case then fails."""

from typing import NamedTuple

import pytest

import minigpt
from minigpt.self_check import find_first_mismatch
from minigpt.testing import case, check_case


class Mutation(NamedTuple):
    original: str
    replacement: str
    operation: str
    failing_case: object


MUTATIONS = {
    "missing barrier before read": Mutation("__syncthreads();  // every warp has", "//", "layer_norm", case(2, 769)),
    "missing barrier before reuse": Mutation("__syncthreads();  // another warp", "//", "layer_norm", case(2, 769)),
    "missing barrier between tiles": Mutation("__syncthreads();  // all warps", "//", "attention", case(1, 70, 1, 8)),
    "divergent barrier": Mutation(
        "__syncthreads();  // every", "if (get_warp_id()) __syncthreads(); //", "layer_norm", case(2, 769)
    ),
    "out-of-bounds write": Mutation("if (i < valid_count)", "if (i <= valid_count)", "add", case(3, 15)),
    "out-of-bounds read": Mutation("i < valid_count ?", "i <= valid_count ?", "layer_norm", case(1, 15)),
    "off-by-one causal bound": Mutation(
        "start <= position;", "start < position;", "cached_attention", case(1, 5, 1, 4)
    ),
    "shared array overflow": Mutation("warp_results[32];", "warp_results[6];", "layer_norm", case(2, 769)),
    "misaligned vector load": Mutation(" && u64(source) % sizeof(vec) == 0", "", "layer_norm", case(3, 15)),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_emulator_detects_mutation(machine, name):
    original, replacement, operation, failing_case = MUTATIONS[name]
    ops, mutated_sources = minigpt.get_backend("cupy"), []
    from minigpt_kernels.cuda.launch import _compile_file

    def mutate_source(source):
        assert original in source
        mutated_sources.append(source.replace(original, replacement))
        return mutated_sources[-1]

    assert check_case(ops, operation, failing_case).passed
    _compile_file.cache_clear()
    machine.mutate_source = mutate_source
    result = check_case(ops, operation, failing_case)
    assert len(mutated_sources) == 1
    assert not result.passed
    assert "error:" not in result.detail  # g++ compiled the mutated source


def test_emulator_detects_missing_async_copy_wait(machine):
    machine.mutate_source = lambda source: source.replace("    wait_for_async_copies();\n", "")
    assert find_first_mismatch(minigpt.get_backend("cupy"), minigpt.Backend()).startswith("attention")
