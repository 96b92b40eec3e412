from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_videos():
    """Public test clips, kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "videos"
    if not folder.is_dir():
        pytest.skip("the public test clips are not beside this checkout")
    return folder
