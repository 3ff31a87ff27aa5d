"""Noting the edits that a pass makes, and the line that makes each."""
