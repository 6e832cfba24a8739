"""The trackers, which pass a run's metrics on to TensorBoard, W&B or MLflow."""
