"""Fine-tuned models that are made long with no training, against their sources in transformers."""
