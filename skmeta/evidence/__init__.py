"""What was measured on held-out samples, and the certificates and thresholds made from it."""
