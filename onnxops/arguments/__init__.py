"""What a call may be given: its inputs, its outputs, the options of `load`, and new weights."""
