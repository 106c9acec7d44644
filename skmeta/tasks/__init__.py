"""Tasks, and how they are checked, split, sampled and packed. Nothing here knows of networks."""
