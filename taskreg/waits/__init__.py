"""A module for each way of waiting, all on the core's `Task`."""
