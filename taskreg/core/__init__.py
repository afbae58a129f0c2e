"""What every kind of wait stands on. It does no I/O and starts no thread: a driver tells it the time."""
