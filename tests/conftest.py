import signal
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_videos():
    """Public test clips, kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "videos"
    if not folder.is_dir():
        pytest.skip("the public test clips are not beside this checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keep file hashes out of the user's cache, but let downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFEAT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and so would the builds that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
