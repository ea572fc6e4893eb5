"""Binary linear probes on the residual stream (e.g. sentiment), and activation steering along their directions."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from minigpt.api import Model, Prompt
from minigpt.errors import MiniGPTError, reraise_as_minigpt_error
from minigpt.generation.settings import GenerationSettings
from minigpt.interpret.embeddings import l2_norm, l2_normalise
from minigpt.interpret.heads import ProgressWrapper
from minigpt.interpret.tables import Table
from minigpt.model.batch import split_range
from minigpt.model.hooks import HookFunction
from minigpt.ops.arrays import Array
from minigpt.validation import validate_float, validate_index

log = logging.getLogger("minigpt")

RIDGE_PENALTIES = np.logspace(-3, 2, 11)  # the candidates for λ / N, where N is the number of examples
DEFAULT_STRENGTH = 0.3  # of steering: it changes GPT-2's sentiment, and the output stays grammatical
FILE_FORMAT = "minigpt probe 1"


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear classifier on one layer's residual stream. Scores are about -1 for class 0 and +1 for class 1."""

    layer: int
    n_layer: int  # of the model that it was fitted to
    classes: tuple[str, str]
    weights: Array  # (C,)
    bias: float
    unit: int  # the index of the channel that best separates the classes
    centre: Array  # (C,): the midpoint of the two class means
    direction: Array  # (C,): the mean of class 1 minus the mean of class 0

    def scores(self, vectors: Array, by_unit: bool = False) -> Array:
        """Return the score of each of `vectors`, using only channel `unit` if `by_unit`.  (..., C) -> (...)"""
        if by_unit:
            return 2 * (vectors[..., self.unit] - self.centre[self.unit]) / self.direction[self.unit]
        return vectors @ self.weights + self.bias

    def accuracy(self, vectors: Array, labels: Array, by_unit: bool = False) -> float:
        """Return the fraction of `vectors` whose predicted class, the sign of the score, matches `labels`."""
        return float(np.mean((self.scores(vectors, by_unit) > 0) == labels))

    def save(self, path: str | Path) -> None:
        text = json.dumps({"format": FILE_FORMAT} | asdict(self), default=lambda array: array.tolist())
        with reraise_as_minigpt_error(OSError):
            Path(path).expanduser().write_text(text, encoding="utf-8")


def load_probe(path: str | Path) -> Probe:
    with reraise_as_minigpt_error(OSError):
        content = Path(path).expanduser().read_bytes()
    try:
        saved = json.loads(content)
        arrays = np.array([saved[name] for name in ("weights", "centre", "direction")], np.float64)
        weights, centre, direction = arrays
        class_0, class_1 = map(str, saved["classes"])
        layer = validate_index("layer", saved["layer"], saved["n_layer"])
        best_unit = validate_index("unit", saved["unit"], len(weights))
        if saved["format"] == FILE_FORMAT and arrays.ndim == 2 and np.isfinite(arrays + saved["bias"]).all():
            bias = float(saved["bias"])
            return Probe(layer, saved["n_layer"], (class_0, class_1), weights, bias, best_unit, centre, direction)
    except (ValueError, LookupError, TypeError):
        pass
    raise MiniGPTError(f"{path} is not a probe in the format {FILE_FORMAT!r}: fit the probe again")


def get_default_layer(n_layer: int) -> int:
    """Return the layer at 3/5 of `n_layer`, 7 in GPT-2: its features are semantic, and later layers still use them."""
    return n_layer * 3 // 5


def fit_probe(model: Model, table: Table, layer: int | None = None, progress: ProgressWrapper = iter) -> Probe:
    """Fit a probe to the mean residual stream after `layer` of each sentence in `table`. The model is unchanged."""
    n_layer = model.config.n_layer
    layer = get_default_layer(n_layer) if layer is None else validate_index("layer", layer, n_layer)
    if np.shape(table.labels) != (len(table.sentences),):
        raise MiniGPTError(f"table.labels must have shape ({len(table.sentences)},), not {np.shape(table.labels)}")
    if (label_values := set(np.asarray(table.labels).tolist())) != {0, 1}:
        raise MiniGPTError(f"table.labels must contain both classes, 0 and 1, and no other, not {label_values!r:.40}")
    [vectors] = sentence_vectors(model, table.sentences, [layer], progress)
    return fit_probe_to_vectors(vectors, table, layer, n_layer)


def fit_probe_to_vectors(vectors: Array, table: Table, layer: int, n_layer: int) -> Probe:
    """Fit a probe by ridge regression on standardised `vectors`, of shape (N, C), with one row per label in `table`."""
    vectors, labels = vectors.astype(np.float64), np.asarray(table.labels)
    mean_0, mean_1 = vectors[labels == 0].mean(axis=0), vectors[labels == 1].mean(axis=0)
    mean, std = vectors.mean(axis=0), vectors.std(axis=0) + 1e-12
    separation = np.abs(mean_1 - mean_0) / std
    if not separation.max() > 1e-4:
        raise MiniGPTError("the two classes have the same mean activations: check that their sentences differ")
    targets = 2.0 * labels - 1
    weights = fit_ridge((vectors - mean) / std, targets - targets.mean()) / std
    bias, best_unit = float(targets.mean() - mean @ weights), int(separation.argmax())
    return Probe(layer, n_layer, table.classes, weights, bias, best_unit, (mean_0 + mean_1) / 2, mean_1 - mean_0)


def fit_ridge(x: Array, y: Array) -> Array:
    """Return the w that minimises |x w - y|² + λ |w|², for centred data.  (N, C), (N,) -> (C,)

    With x = U S Vᵀ, the fitted values are U · S² / (S² + λ) · Uᵀ y. A row's leave-one-out residual is its residual
    divided by 1 - leverage, so leave-one-out cross-validation selects λ without refitting.
    """
    u, s, vt = np.linalg.svd(x, full_matrices=False)

    def compute_leave_one_out_error(penalty: float) -> float:
        shrinkage = s**2 / (s**2 + penalty)
        leverage = u**2 @ shrinkage + 1 / len(y)
        residuals = y - u @ (shrinkage * (y @ u))
        return float(np.mean((residuals / (1 - leverage)) ** 2))

    penalty = min(RIDGE_PENALTIES * len(y), key=compute_leave_one_out_error)
    return (s / (s**2 + penalty) * (y @ u)) @ vt


def sentence_vectors(
    model: Model, sentences: Sequence[str], layers: Sequence[int], progress: ProgressWrapper = iter
) -> Array:
    """Return the residual stream after each of `layers`, mean-pooled over each sentence's tokens.  (layers, N, C)"""
    if isinstance(sentences, str):
        raise MiniGPTError(f"sentences must be a list of strings, not the string {sentences!r:.40}")
    hook_names = [f"blocks.{validate_index('layer', layer, model.config.n_layer)}.resid_post" for layer in layers]
    max_length = model.config.n_positions - 1  # the BOS token takes one position
    sequences = [model.encode(sentence) for sentence in sentences]
    if truncated_count := sum(len(ids) > max_length for ids in sequences):
        log.warning("%d sentences exceed the context: truncated to their first %d tokens", truncated_count, max_length)
    rows_by_length = defaultdict(list)  # sequences of equal length form a batch without padding
    for row, ids in enumerate(sequences):
        rows_by_length[len(model.encode_sequence(ids[:max_length]))].append(row)
    batches = [
        rows[span]
        for length, rows in rows_by_length.items()
        for span in split_range(len(rows), model.ops.tokens_per_pass // length)
    ]
    vectors = np.empty((len(hook_names), len(sequences), model.config.n_embd), model.weights.flat.dtype)
    for rows in progress(batches):
        residuals = _compute_residuals(model, np.stack([sequences[row][:max_length] for row in rows]), hook_names)
        vectors[:, rows] = [residual.mean(axis=1) for residual in residuals]
    return vectors


def token_scores(model: Model, probe: Probe, text: Prompt, by_unit: bool = True) -> Array:
    """Return the score of `probe` at each token of `text`, using only its best unit if `by_unit`.  (T,)"""
    [residual] = _compute_residuals(model, model.encode_sequence(text)[None], [_get_hook_name(model, probe)])
    return probe.scores(residual[0], by_unit)


def steering(model: Model, probe: Probe, strength: float) -> dict[str, HookFunction]:
    """Create a hook that adds a steering vector at every position: towards class 1, or class 0 if `strength` < 0.

    The vector's norm is |`strength`| times that of a typical activation, independent of the inter-class distance.
    """
    strength = validate_float("strength", strength, lambda s: abs(s) <= 100, "from -100 to 100")
    steering_vector = strength * l2_norm(probe.centre) * l2_normalise(probe.direction)
    return {_get_hook_name(model, probe): lambda name, x: x + steering_vector}


def _get_hook_name(model: Model, probe: Probe) -> str:
    """Return the hook point of `probe`, after validating it against the model's depth and width."""
    config = model.config
    if (probe.n_layer, len(probe.weights)) != (config.n_layer, config.n_embd):
        raise MiniGPTError(
            f"the probe was fitted to a model with {probe.n_layer} layers of width {len(probe.weights)}, "
            f"but this model has {config.n_layer} layers of width {config.n_embd}"
        )
    return f"blocks.{probe.layer}.resid_post"


def _compute_residuals(model: Model, ids: Array, hook_names: list[str]) -> list[Array]:
    """Return the activations of `ids` at each hook point.  (B, T) -> (B, T, C) each

    Position 0 has an outlier norm for any token, so a BOS token is prepended and its activations are dropped.
    """
    bos_ids = np.tile(model.create_request("", GenerationSettings()).window, (len(ids), 1))
    activations = model.activations(np.hstack([bos_ids, ids]), hook_names)
    return [activations[name][:, 1:] for name in hook_names]
