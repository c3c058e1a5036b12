"""The `mxfp4-mm` command: one module per subcommand."""
