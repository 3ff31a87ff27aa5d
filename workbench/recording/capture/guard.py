"""The former name of `SavedState`."""

from workbench.recording.capture.saved_state import SavedState as Guard

__all__ = ["Guard"]
