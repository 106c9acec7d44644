"""Tasks, and how they are checked, split, sampled and packed. Knows no networks or bounds."""
