"""What counts as one independent sample, and the signs that samples are not."""
