"""The model of a flat table with an id column: fitting it, measuring it, and keeping it current."""
