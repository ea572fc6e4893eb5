"""Quantise a whole model: calibrate it or read the cached result, then pack each weight for the backend."""

import logging

from minigpt.model.buffer import ParamBuffer
from minigpt.model.config import Config
from minigpt.model.params import Params, list_linears, map_linears
from minigpt.model.variant import get_architecture_key
from minigpt.ops.arrays import Linear
from minigpt.ops.backend import Backend, is_builtin_backend
from minigpt.ops.precision import GROUP_SIZE, QuantisedWeight, RescoredWeight
from minigpt.precision import LayerQuantisationConfig, QuantisationConfig, get_precision_config
from minigpt.quantisation import disk_cache
from minigpt.quantisation.calibration import calibrate_model, check_finite_values
from minigpt.quantisation.text import sample_windows
from minigpt.tokenizer import Tokenizer

log = logging.getLogger("minigpt")

LOG_PARAMETER_THRESHOLD = 5_000_000  # log the calibration warning only for models with more parameters than this


def get_quantisation_config(precision: str, ops: Backend, config: Config) -> QuantisationConfig | None:
    """Return the quantisation config of `precision`, adapted to the backend `ops` and the model `config`."""
    quantisation = get_precision_config(precision).quantisation
    if quantisation is None:
        return None
    if "int8" not in ops.precisions:  # the backend has no integer matrix product
        quantisation = quantisation._replace(lm_head=LayerQuantisationConfig(16), rescored_count=0)
    width = min(max(config.n_embd, 48), 768)  # fewer channels need fewer samples
    return quantisation._replace(calibration_token_count=quantisation.calibration_token_count * width // 768)


def quantise_params(
    ops: Backend, config: Config, weights: ParamBuffer, tokenizer: Tokenizer | None, quantisation: QuantisationConfig
) -> Params:
    """Return the parameter tree with quantised linear weights. All other parameters remain views of `weights`."""
    params = weights.params
    by_index = _load_or_calibrate_layers(ops, config, weights, tokenizer, quantisation)
    by_id = {id(layer.weight): by_index.pop(n) for n, layer in enumerate(list_linears(params)) if n in by_index}

    def pack_layer(layer: Linear) -> Linear:
        quantised = by_id.pop(id(layer.weight), None)  # popping frees the codes once they are packed
        if quantised is None:
            return layer
        if layer is params.lm_head and quantisation.rescored_count:
            return layer._replace(weight=ops.pack(RescoredWeight(quantised, layer.weight, quantisation.rescored_count)))
        return layer._replace(weight=ops.pack(quantised))

    return map_linears(pack_layer, params)


def count_decode_bytes(config: Config, params: Params, quantisation: QuantisationConfig | None) -> int:
    """Return the bytes of weights, scales and rescored rows that one decode step reads."""
    if quantisation is None:
        return sum(layer.weight.nbytes for layer in list_linears(params))
    byte_count = min(quantisation.rescored_count, config.vocab_size) * config.n_embd * 4
    for layer in list_linears(params):
        inputs, outputs = layer.weight.shape
        bits = (quantisation.lm_head if layer is params.lm_head else quantisation.blocks).bits
        scale_count = 0 if bits == 16 else -(-inputs // GROUP_SIZE) * outputs
        byte_count += inputs * outputs * bits // 8 + 2 * scale_count
    return byte_count


def _load_or_calibrate_layers(
    ops: Backend, config: Config, weights: ParamBuffer, tokenizer: Tokenizer | None, quantisation: QuantisationConfig
) -> dict[int, QuantisedWeight]:
    flat = ops.to_numpy(weights.flat)
    backend_key = None if is_builtin_backend(ops) else ops.name  # a user's backend may compute other activations
    key = disk_cache.compute_key(flat, config, get_architecture_key(config), quantisation, backend_key)
    quantised = disk_cache.read_entry(key)
    if quantised is None:
        check_finite_values(flat, "weights")
        if flat.size > LOG_PARAMETER_THRESHOLD:
            log.warning(
                "calibrating %d-bit weights (up to a minute for gpt2); later runs reuse them", quantisation.blocks.bits
            )
        windows = sample_windows(ops, config, weights.params, tokenizer, quantisation.calibration_token_count)
        quantised = calibrate_model(ops, config, weights.params, windows, quantisation)
        disk_cache.write_entry(key, quantised)
    return quantised
