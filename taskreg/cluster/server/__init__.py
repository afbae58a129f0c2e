"""The answering side of a node: admitting requests, running each handler once, and sending the replies."""
