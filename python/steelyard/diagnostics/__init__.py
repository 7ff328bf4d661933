"""Whether weights can be trusted: tests, the verdict, plots and the HTML page."""
