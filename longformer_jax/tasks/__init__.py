"""One file per task: its model, batches, loss and metrics."""
