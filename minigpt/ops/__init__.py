"""The operations of a GPT, one per module, each forward directly above its backward.

Shapes use N tokens in B sequences of T tokens, C channels, H heads of D = C / H channels, and V tokens in the
vocabulary. `d_x` is the gradient of the loss with respect to `x`, and has its shape. A backward returns the gradient
of its input, and adds the gradients of its parameters to `grads`.

This package imports no other minigpt module. The model and the kernels both import their types from it, and the
`Backend` class of backend.py is the interface between the two.
"""
