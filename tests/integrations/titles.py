import re


def short_titles(recording):
    """Without the function and line of each graph."""
    return [re.sub(r" of \S+ at [^,]+", "", title) for title in recording.titles]
