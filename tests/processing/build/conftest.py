import pytest
from teachers import Scripted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def new(tmp_path):
    """Makes teachers, each with an empty diary."""
    diaries = (tmp_path / f"diary{number}" for number in range(100))
    return lambda kind=Scripted, **options: kind(next(diaries), **options)
