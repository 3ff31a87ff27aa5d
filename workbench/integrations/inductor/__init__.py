"""Watching a real `torch.compile`. Inductor is slow to import, so it loads on first use."""
