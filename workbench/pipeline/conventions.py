"""Where a `test_repro.py` that version 0.1.0 saved for a `wb.lossy` pass looks for its class.

That file builds the instance from its `__dict__`, so `passes` and `min_snr` must stay its fields.
"""

from workbench.recording.passes.conventions import Lossy

__all__ = ["Lossy"]
