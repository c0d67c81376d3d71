"""From traced steps to machine code on the CPU, and running that."""
