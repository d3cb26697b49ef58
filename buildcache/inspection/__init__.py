"""What the command line shows of entries, graphs and runs, as plain data."""
