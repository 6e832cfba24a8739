"""The trackers are sidecars that pass a run's metrics on to TensorBoard, W&B or MLflow."""
