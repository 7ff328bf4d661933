"""Infrastructure with no statistical logic: atomic files, threads, jobs and progress."""
