"""The whitening and the step rule that the optimizers for JAX and for PyTorch share.

Nothing here imports JAX or PyTorch, or reads a value back from a device. The argument `xp` is the
array library, by the array API standard. A *stack* holds matrices of one shape on its first axis.
"""
