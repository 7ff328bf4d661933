from tests.cli.conftest import files, samples, steelyard  # noqa: F401
