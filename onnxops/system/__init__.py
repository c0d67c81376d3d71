"""What onnxops needs of the machine: its limits, forks and threads, a compiler, downloads and the cache's place."""
