"""The compiled path on GPUs, and on every other device but the CPU. engine/device.py records what is made here."""
