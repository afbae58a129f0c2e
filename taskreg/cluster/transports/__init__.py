"""The ways in which frames get from one node to another: TCP, NATS, and a node to itself."""
