"""The `.wb` format: its schema, its reader and writer, and the migration from version 1."""
