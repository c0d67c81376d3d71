"""Runs compiled plans. It needs only numpy."""
