"""Networks, Gaussian weights, padded batches of tasks, and the base learners."""
