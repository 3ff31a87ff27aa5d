"""Writing a reduced failure as a script, a regression test and a bug report."""
