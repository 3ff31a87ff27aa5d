"""The views as a notebook or a browser gets them."""
