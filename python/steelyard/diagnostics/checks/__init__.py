"""The statistical checks of a closure report. Each takes a `SamplePair` and returns frozen results."""
