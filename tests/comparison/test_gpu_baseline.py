"""The PyTorch decoder that is the baseline of benchmarks/gpu.py."""

import pytest

torch = pytest.importorskip("torch")


def test_cached_decode_matches_full_forward_pass():
    from benchmarks.engines.with_pytorch import Decoder

    decoder = Decoder("eager", 8, "cpu", vocab_size=64, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    model = decoder.model.float()
    decoder.caches = [[cache.float() for cache in pair] for pair in decoder.caches]
    for parameter in model.parameters():
        parameter.normal_()
    ids = decoder.generate_tokens()
    hidden = model.trunk(model.tokens[torch.tensor([[1, *ids[:-1]]])] + model.positions)
    assert ids == (hidden[0] @ model.tokens.T).argmax(dim=-1).tolist()
    assert len(set(ids)) > 1
