"""Reading rows, labels, ids and frames as users hold them. Nothing here knows of tasks."""
