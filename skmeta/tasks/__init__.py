"""Tasks, and how they are checked, split, sampled and transformed. Knows no networks or bounds."""
