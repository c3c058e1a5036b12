"""Dispatch policies, one module each. `registry` lists them."""
