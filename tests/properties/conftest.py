import pytest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For all of a test's examples, each of which writes its file anew."""
    return tmp_path_factory.mktemp("files")
