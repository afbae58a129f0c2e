"""Quorums as pure rules: no state, clock or lock. The registry and the job store both judge votes by them."""
