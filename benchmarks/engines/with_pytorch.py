"""A minimal GPT-2 in PyTorch: fused attention, fused AdamW, and a vocabulary padded to a multiple of 64."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.engines.base import TrainingEngine


class Block(nn.Module):
    def __init__(self, width: int, n_head: int) -> None:
        super().__init__()
        self.n_head = n_head
        self.qkv_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output_projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            part.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for part in self.qkv_projection(x).chunk(3, dim=-1)
        )
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output_projection(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocab_size: int, n_positions: int, n_embd: int, n_layer: int, n_head: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(-(-vocab_size // 64) * 64, n_embd))
        self.positions = nn.Parameter(torch.empty(n_positions, n_embd))
        self.trunk = nn.Sequential(*(Block(n_embd, n_head) for _ in range(n_layer)), nn.LayerNorm(n_embd))
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        hidden = self.trunk(functional.embedding(batch[:, :-1], self.tokens) + self.positions)
        return functional.cross_entropy(functional.linear(hidden, self.tokens).flatten(0, 1), batch[:, 1:].flatten())


def reject_emulated_bfloat16(precision: str, device: str = "cpu") -> None:
    """Reject a `precision` of bfloat16 if `device` emulates it, since that is too slow for a baseline."""
    if (precision, device) == ("bfloat16", "cpu") and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        raise RuntimeError("precision bfloat16 is emulated by PyTorch on this CPU; use float32")


class PyTorchTrainingEngine(TrainingEngine):
    package = "torch"

    def __init__(
        self, threads: int, precision: str, compiled: bool, batch: int, device: str = "cpu", **sizes: int
    ) -> None:
        super().__init__(sizes["vocab_size"], batch, sizes["n_positions"])
        reject_emulated_bfloat16(precision, device)
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.device, model = device, Gpt(**sizes).to(device)
        self.parameters = list(model.parameters())
        self.forward = torch.compile(model) if compiled else model
        self.autocast = precision == "bfloat16"
        groups = [
            {"params": [parameter for parameter in self.parameters if parameter.ndim == 2], "weight_decay": 0.1},
            {"params": [parameter for parameter in self.parameters if parameter.ndim != 2], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.95), fused=True)

    def run_training_step(self, batch: np.ndarray) -> float:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            loss = self.forward(torch.from_numpy(batch).to(self.device))
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.item()


class Decoder:
    """Greedy decoding in bfloat16 with a KV cache: "eager", as a CUDA graph ("graphs"), or "compiled" into one."""

    def __init__(self, mode: str, token_count: int, device: str, **sizes: int) -> None:
        torch.manual_seed(0)
        self.model = Gpt(**sizes).to(device, torch.bfloat16).requires_grad_(False)
        shape = 1, sizes["n_head"], token_count, sizes["n_embd"] // sizes["n_head"]
        self.caches = [[self.model.tokens.new_zeros(shape) for _ in "kv"] for _ in range(sizes["n_layer"])]
        self.cache_positions = torch.arange(token_count, device=device)
        self.token, self.position = (torch.zeros(1, dtype=torch.long, device=device) for _ in range(2))
        self.advance = torch.compile(self.run_decode_step) if mode == "compiled" else self.run_decode_step
        if mode != "eager":
            self.advance()  # compilation and kernel loading are not allowed during graph capture
            torch.cuda.synchronize()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.advance()
            self.advance = self.graph.replay

    def run_decode_step(self) -> None:
        model, causal_mask = self.model, (self.cache_positions <= self.position).view(1, 1, 1, -1)
        x = functional.embedding(self.token, model.tokens) + functional.embedding(self.position, model.positions)
        *blocks, norm = model.trunk
        for block, (keys, values) in zip(blocks, self.caches, strict=True):
            q, k, v = block.qkv_projection(x).view(3, 1, block.n_head, 1, -1)
            keys.index_copy_(2, self.position, k)
            values.index_copy_(2, self.position, v)
            x = x + block.output_projection(
                functional.scaled_dot_product_attention(q, keys, values, causal_mask).reshape(1, -1)
            )
            x = x + block.mlp(x)
        self.token.copy_(functional.linear(norm(x), model.tokens).argmax(dim=-1))
        self.position.add_(1)

    def generate_tokens(self) -> list[int]:
        """Decode from token id 1, copying each token to the host before the next step, as minigpt does."""
        self.token.fill_(1)
        self.position.zero_()
        ids = []
        for _ in range(len(self.cache_positions)):
            self.advance()
            ids.append(self.token.item())
        return ids
