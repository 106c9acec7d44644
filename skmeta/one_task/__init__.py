"""A model adapted to one given task, and that task's own certificate."""
