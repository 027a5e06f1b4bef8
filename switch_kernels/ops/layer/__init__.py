"""Routing and the fused experts as one op, and so one autograd node."""
