"""A compiler as the last stage: its results are judged, and a difference is narrowed down."""
