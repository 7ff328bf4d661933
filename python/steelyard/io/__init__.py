"""Readers and writers of Parquet, ROOT and text files, and the `Dataset` that reads them in batches."""
