"""The asking side of a node: requests, their IDs, and what each peer has yet to be sent or to answer."""
