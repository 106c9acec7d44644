"""Rows, labels, ids and frames as users hold them. Knows no tasks."""
