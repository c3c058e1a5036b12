"""Our own `task`, `reference` and `utils`: the modules that the server puts beside a submission."""
