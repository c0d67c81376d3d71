"""The compiled path on GPUs, and on every other device but the CPU. gpu/recorder.py records what is made here."""
