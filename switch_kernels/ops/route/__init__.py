"""Choosing experts and slots, and the router's backward pass."""
