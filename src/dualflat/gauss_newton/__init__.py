"""The Levenberg-Marquardt step that `fit_equations` and `torch.GaussNewton` share.

It is written against the array API standard, and imports neither JAX nor PyTorch.
"""
