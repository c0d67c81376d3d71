"""What `torch.convert` and `jax.convert` share. Nothing here imports either framework."""
