"""The inference engines, and minigpt's speed and KL targets."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.paths import MINIGPT_ENVIRONMENT, get_converted_model_path
from benchmarks.processes import EngineSpec
from benchmarks.rounds import Measurements

MODES = {
    "numpy-float32": {"backend": "numpy", "precision": "float32"},
    "numba-float32": {"backend": "numba", "precision": "float32"},
    "numba-speculative": {"backend": "numba", "precision": "float32", "speculative": True},
    "numba-bfloat16": {"backend": "numba", "precision": "bfloat16"},
    "numba-int8": {"backend": "numba", "precision": "int8"},
    "numba-int4": {"backend": "numba", "precision": "int4"},
}
REFERENCE = "numpy-float32"
KL_LIMIT = 0.1  # nats per token, for a peer to be a baseline of int8
NON_SPECULATIVE_MODES = ("numba-float32", "numba-bfloat16", "numba-int8", "numba-int4")


@dataclass(frozen=True)
class Peer:
    family: str
    precision: str
    bits: int
    conversion: str | None  # the name of its converted model in setup_peers; None if it loads the original
    within_kl_limit: bool = True  # assumed when a run does not measure KL


FAMILIES = {
    "transformers": ("torch", "with_transformers:TransformersEngine"),
    "ctranslate2": ("torch", "with_ctranslate2:CTranslate2Engine"),
    "llama.cpp": ("llama", "with_llama:LlamaEngine"),
    "openvino": ("openvino", "with_openvino:OpenVinoEngine"),
}
PEERS = {
    f"{peer.family}-{peer.precision}": peer
    for peer in (
        Peer("transformers", "float32", 32, None),
        Peer("ctranslate2", "float32", 32, "ctranslate2"),
        Peer("llama.cpp", "F32", 32, "gguf"),
        Peer("openvino", "f32", 32, "openvino-fp32"),
        Peer("transformers", "bfloat16", 16, None),
        Peer("llama.cpp", "F16", 16, "gguf"),
        Peer("llama.cpp", "BF16", 16, "gguf"),
        Peer("openvino", "bf16", 16, "openvino-fp32"),
        Peer("openvino", "int8", 8, "openvino-int8"),
        Peer("llama.cpp", "Q8_0", 8, "gguf"),
        Peer("ctranslate2", "int8", 8, "ctranslate2", within_kl_limit=False),
        Peer("llama.cpp", "Q4_0", 4, "gguf", within_kl_limit=False),
    )
}
ENGINE_NAMES = (*MODES, *PEERS)


def get_engine_spec(name: str, model_directory: Path) -> EngineSpec:
    if name in MODES:
        return EngineSpec(
            name, MINIGPT_ENVIRONMENT, "with_minigpt:MinigptEngine", {"path": str(model_directory), **MODES[name]}
        )
    peer = PEERS[name]
    path = get_converted_model_path(model_directory, peer.conversion) if peer.conversion else model_directory
    return EngineSpec(name, *FAMILIES[peer.family], {"path": str(path), "precision": peer.precision})


def get_baselines(group: str, results: Measurements) -> list[str]:
    """Return the names of the peers in the baseline group `group`."""

    def is_within_kl_limit(name: str) -> bool:
        kl = results.compute_median("kl", name)
        return PEERS[name].within_kl_limit if kl is None else kl < KL_LIMIT

    return {
        "transformers": ["transformers-float32"],
        "float32": [name for name, peer in PEERS.items() if peer.bits == 32],
        "16-bit": [name for name, peer in PEERS.items() if peer.bits == 16],
        "KL under 0.1": [name for name in PEERS if is_within_kl_limit(name)],
        "any": list(PEERS),
    }[group]


# minigpt mode -> (baseline group, minimum speed ratio to the group's fastest peer, by workload)
SPEED_TARGETS = {
    "numpy-float32": ("transformers", {"decode": 2}),
    "numba-float32": ("float32", {"decode": 1.2, "prefill": 1.15, "batch": 1.5}),
    "numba-speculative": ("float32", {"decode": 2, "sampled": 2}),
    "numba-bfloat16": ("16-bit", {"decode": 1.25, "prefill": 1.1, "batch": 1.8}),
    "numba-int8": ("KL under 0.1", {"decode": 2, "prefill": 1.6, "batch": 2.5}),
    "numba-int4": ("any", {"decode": 2, "prefill": 1, "batch": 2}),
}
KL_TARGETS = {"numba-bfloat16": 0.0005, "numba-int8": 0.006, "numba-int4": 0.15}
