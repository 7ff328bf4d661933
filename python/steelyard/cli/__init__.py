"""The command line: argument parsing, console output and exit statuses."""
