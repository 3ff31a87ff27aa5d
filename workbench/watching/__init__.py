"""Recording the compilers that run inside a block. A watch only reads."""
