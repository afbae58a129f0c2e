"""A scheduler's side of durable jobs: declaring them, claiming them and running them."""
