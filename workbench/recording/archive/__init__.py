"""The `.wb` file: steps and results as JSON, and tensors as safetensors."""
