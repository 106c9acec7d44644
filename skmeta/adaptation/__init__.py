"""A network with its learner: adapting to batches of tasks, and predicting their queries."""
