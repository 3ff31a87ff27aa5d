"""Calling other people's passes, whatever their convention, on copies that they may ruin."""
