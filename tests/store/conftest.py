import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def scratch():
    """A folder for tests that commit hundreds of times: in memory if possible, where a sync costs nothing."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)
