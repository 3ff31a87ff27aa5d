"""What the passes share: facts about operators, memory and strides, and edits that keep `meta`."""
