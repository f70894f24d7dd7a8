"""The clustering that adapting rests on, in NumPy: kernels, viewpoints and mixtures."""
