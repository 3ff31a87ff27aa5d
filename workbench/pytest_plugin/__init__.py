"""What pytest's `--wb-` flags do. The top-level module `pytest_workbench` declares them."""
