"""Old module paths that saved repros import. Nothing in the package uses them."""
