"""Running graphs with collectives, on every rank of torch.distributed at once."""
