"""Finding out which tasks are independent samples, and whether a fit has seen them."""
