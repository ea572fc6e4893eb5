"""The GPT-2 network: its parameters, forward pass and backward pass. The architecture is defined in gpt2.py."""
