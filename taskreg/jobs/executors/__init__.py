"""Where attempts run: on a pool of threads, on an event loop, or in a process that a thread waits for."""
