"""The compiled path. Replaying a plan needs only numpy; tracing one imports the ops, and so tinygrad."""
