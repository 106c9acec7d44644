"""Running scikit-learn's row transformers on tasks, as steps of a pipeline."""
