"""The JSON data of the explorer's panels, which minigpt.interpret computes from one cached forward pass."""

import base64
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from minigpt.alignment.format import get_tokenizer
from minigpt.api import Model
from minigpt.generation.settings import GenerationSettings
from minigpt.interpret.embeddings import trajectory
from minigpt.interpret.predictions import compute_next_logits, logit_lens
from minigpt.ops.arrays import Array
from minigpt.ops.sampling import compute_probabilities
from minigpt.server import limits
from minigpt.server.choices import get_token_bytes
from minigpt.server.responses import Json

NEXT_TOKEN_TOP_K = 10
TRAJECTORY_TOP_K = 5
TokenIds = tuple[int, ...]


class ForwardResult(NamedTuple):
    activations: dict[str, Array]  # excluding the attention patterns
    attention: bytes  # the patterns' lower triangles, with each weight quantised to round(255 √weight)
    logits: Array  # (V,): of the next token
    probs: Array  # (V,): before temperature, top-k and top-p


class PanelRenderer:
    """Computes panel data on the engine thread. Each method truncates `ids` to the last `max_length` tokens."""

    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer, config = model, get_tokenizer(model), model.config
        max_pattern_length = math.isqrt(limits.MAX_ATTENTION_WEIGHTS // (config.n_layer * config.n_head))
        self.max_length = min(limits.MAX_EXPLORER_TOKENS, config.n_positions, max_pattern_length)
        # With this cache, changing a sampling parameter needs no forward pass.
        self._get_forward_result = functools.lru_cache(maxsize=4)(self._run_forward)

    def render_text_panels(self, ids: TokenIds, settings: GenerationSettings) -> Json:
        """Return the data of every panel except the logit lens."""
        ids = ids[-self.max_length :]
        result = self._get_forward_result(ids)
        path = trajectory(self.model, ids, TRAJECTORY_TOP_K, result.activations)
        rows = zip(path.fan_ids.tolist(), _round_values(path.fan_probs), _round_values(path.fan_points), strict=True)
        predictions = [
            [self._render_token(id) | {"p": p, "point": point} for id, p, point in zip(*row, strict=True)]
            for row in rows
        ]
        return {
            "tokens": [self._render_token(id) for id in ids],
            "tokenProbs": [None, *path.actual.tolist()],
            "attention": base64.b64encode(result.attention).decode(),
            "points": _round_values(path.points),
            "predictions": predictions,
            "nextToken": self.render_next_token(ids, settings),
        }

    def render_next_token(self, ids: TokenIds, settings: GenerationSettings) -> Json:
        """Return the most probable next tokens, with their probabilities after and before applying `settings`."""
        result = self._get_forward_result(ids[-self.max_length :])
        logits = result.logits
        probs = compute_probabilities(logits, settings.temperature, settings.top_k or len(logits), settings.top_p or 1)
        count = min(NEXT_TOKEN_TOP_K, len(logits))
        threshold = np.partition(logits, -count)[-count]
        top_ids = sorted(np.flatnonzero(logits >= threshold).tolist(), key=lambda id: -logits[id])[:count]
        return {
            "candidates": [self._render_token(id) | {"p": probs[id], "rawP": result.probs[id]} for id in top_ids],
            "supportSize": int(np.count_nonzero(probs)),
        }

    def render_logit_lens(self, ids: TokenIds) -> Json:
        """Return the top-1 prediction of each layer at the last MAX_LENS_TOKENS positions."""
        ids = ids[-self.max_length :]
        start = max(len(ids) - limits.MAX_LENS_TOKENS, 0)
        activations = {name: x[start:] for name, x in self._get_forward_result(ids).activations.items()}
        lens = logit_lens(self.model, ids[start:], 1, activations)
        rows = zip(lens.ids[..., 0].tolist(), _round_values(lens.probs[..., 0]), strict=True)
        layers = [[self._render_token(id) | {"p": p} for id, p in zip(*row, strict=True)] for row in rows]
        return {"startPosition": start, "layers": layers}

    def _run_forward(self, ids: TokenIds) -> ForwardResult:
        activations = self.model.activations(ids, ["blocks.*.attn.pattern", "blocks.*.resid_post", "ln_final"])
        causal_mask = np.tri(len(ids), dtype=bool)
        quantised_patterns = []
        for layer in range(self.model.config.n_layer):
            weights = activations.pop(f"blocks.{layer}.attn.pattern")[:, causal_mask]
            quantised_patterns.append(np.rint(255 * np.sqrt(weights)).astype(np.uint8).tobytes())
        logits = compute_next_logits(self.model, ids, activations)
        probs = compute_probabilities(logits, 1, len(logits), 1)
        return ForwardResult(activations, b"".join(quantised_patterns), logits, probs)

    def _render_token(self, id: int) -> Json:
        return {"id": id, "text": get_token_bytes(self.tokenizer, id).decode("utf-8", "backslashreplace")}


def _round_values(values: Array) -> list[Any]:
    """Return `values` as nested lists, rounded to 5 decimals to shorten the JSON."""
    return list(values.astype(np.float64).round(5).tolist())
