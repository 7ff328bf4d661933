from tests.cli.conftest import steelyard  # noqa: F401
