"""Added attention variants: `NAME.py` here is `--model.attention NAME`. See docs/sweeps.md.

Its `Attention(width)` is a module that keeps the shape of its input, and takes the place of CSAM in each block.
They live in the package, and not at a path, so that a weights file can never name code to run.
"""
