"""Plain records, and the copying and reading that every layer shares."""
