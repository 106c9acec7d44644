"""What a fit measured, and the claims, sets and records that are made from it."""
