"""Ships a model: to transformers, with the PyTorch file that its folder carries, and to ONNX Runtime."""
