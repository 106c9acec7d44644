"""The estimators of tasks, the model that they adapt to one task, and its ONNX export."""
