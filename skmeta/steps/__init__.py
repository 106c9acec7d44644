"""scikit-learn's transformers as steps of a pipeline of tasks."""
