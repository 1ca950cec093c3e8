"""What operators do to a bus. The command line and the console are thin fronts on this."""
