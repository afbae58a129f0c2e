"""The databases under a job store."""
