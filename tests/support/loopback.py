"""Keeping Ray and the S3 clients from calling anything but this machine."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

KEY, SECRET = "local", "local-secret"


def isolate():
    """Call before Ray or boto3 is imported. Child processes inherit the settings."""
    # Ray's socket paths must be short, which rules out pytest's own temporary folder.
    home = tempfile.mkdtemp(prefix="tp", dir="/tmp" if os.name == "posix" else None)
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file Ray asks the cloud metadata addresses which cloud it is on.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name in list(os.environ):
        if name.startswith(("AWS_", "RAY_ADDRESS")) or name.lower() in (
            "http_proxy",
            "https_proxy",
        ):
            del os.environ[name]
    os.environ.update(
        HOME=home,
        USERPROFILE=home,  # This is the home folder on Windows.
        TMPDIR=home,
        RAY_TMPDIR=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_REGION="us-east-1",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_ENDPOINT_URL="http://127.0.0.1:9",  # Until a test names its own server.
        HF_HUB_OFFLINE="1",
        PYTHONPATH=str(Path(__file__).parents[1]),  # Workers import the trainables.
    )
    tempfile.tempdir = None
