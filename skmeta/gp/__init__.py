"""The Gaussian process behind the Gaussian head, on tensors alone."""
