"""The Gaussian head: a base prediction, plus each task's own function from a learned prior."""
