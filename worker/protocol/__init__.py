"""What a worker and a coordinator say to each other. No I/O."""
