"""Gradients and AdamW, compared with PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch
from transformers import GPT2LMHeadModel

import minigpt

TEXT = (
    "The ferry left at dawn, and by noon the island was a grey line behind us. Nobody spoke until the captain "
    "brought out a kettle, four tin cups and the remains of a cake. After that we were friends for the whole crossing."
)
SETTINGS = {"betas": (0.9, 0.95), "weight_decay": 0.1}


class TorchTrainer:
    def __init__(self, directory, learning_rate):
        self.model = GPT2LMHeadModel.from_pretrained(directory, dtype=torch.float64, attn_implementation="sdpa").eval()
        self.named = dict(self.model.transformer.named_parameters())
        groups = [
            {"params": [p for p in self.named.values() if p.ndim >= 2]},
            {"params": [p for p in self.named.values() if p.ndim < 2], "weight_decay": 0},
        ]
        self.optimiser = torch.optim.AdamW(groups, learning_rate, **SETTINGS, fused=True)

    def backward(self, batch):
        ids = torch.tensor(batch, dtype=torch.long)
        self.optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(self.model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        return loss.item()

    def update_parameters(self):
        torch.nn.utils.clip_grad_norm_(self.named.values(), 1.0)
        self.optimiser.step()


def test_tiny_float64_model_training_matches_pytorch(tiny_model, tmp_path):
    model = tiny_model(precision="float64")
    model.save(tmp_path)
    torch_trainer, trainer = TorchTrainer(tmp_path, 1e-2), minigpt.Trainer(model, 1e-2, **SETTINGS)
    for batch in np.random.default_rng(0).integers(11, size=(10, 3, 17)):
        assert trainer.step(batch) == pytest.approx(torch_trainer.backward(batch), abs=1e-10)
        torch_trainer.update_parameters()
    max_error = max(
        np.abs(array - torch_trainer.named[name].detach().numpy()).max() for name, array in model.weights.named.items()
    )
    print(f"parameters differ by {max_error:.1e}")
    assert max_error < 1e-8


@pytest.fixture(scope="module")
def reference_run(gpt2_directory):
    """Return ten batches, PyTorch's gradients for the first, and its loss before each step."""
    ids = minigpt.load(gpt2_directory, "numpy").tokenizer.encode(TEXT)
    batches = [np.stack([ids[start : start + 13], ids[start + 20 : start + 33]]) for start in range(10)]
    torch_trainer, losses = TorchTrainer(gpt2_directory, 1e-4), []
    for batch in batches:
        losses.append(torch_trainer.backward(batch))
        if len(losses) == 1:
            grads = {name: p.grad.numpy().astype(np.float32) for name, p in torch_trainer.named.items()}
        torch_trainer.update_parameters()
    return batches, grads, losses


@pytest.mark.weights
def test_gpt2_gradients_and_training_match_pytorch(gpt2_directory, reference_run, backend):
    (batches, expected_grads, expected_losses), model = reference_run, minigpt.load(gpt2_directory, backend)
    grads = model.gradients(batches[0])[1]
    assert grads.keys() == expected_grads.keys()
    max_error = max(np.linalg.norm(grads[name] - grad) / np.linalg.norm(grad) for name, grad in expected_grads.items())
    del grads
    trainer = minigpt.Trainer(model, 1e-4, **SETTINGS)
    steps = 3 if backend == "numpy" else 10  # NumPy is slow, and the tiny model's test covers ten of its steps
    max_loss_error = np.abs(
        np.subtract([trainer.step(batch) for batch in batches[:steps]], expected_losses[:steps])
    ).max()
    print(f"{backend}: gradients differ by {max_error:.1e}, and losses by {max_loss_error:.1e}")
    assert max_error < 1e-3
    assert max_loss_error < 5e-4
