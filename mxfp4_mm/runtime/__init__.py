"""From a call to a plan: checking operands, reading variables and tables, and dispatch."""
