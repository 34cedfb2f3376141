"""The daemon's side of a run: starting supervisors, and hearing from them."""
