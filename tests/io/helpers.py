from steelyard.apply.outputs import open_writer
from steelyard.io.locations import get_format_suffix


def write_tables(path, *tables):
    with open_writer(path, get_format_suffix(path), tables[0].schema, {}) as write_table:
        for table in tables:
            write_table(table)


def read_batches(dataset, columns=(), keep=()):
    return [make_batch() for make_batch in dataset.select_columns(columns, keep).decode_batches(dataset.files)]
