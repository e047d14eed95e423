"""Every command of every task, timed through the command line and through Python."""
