"""Tune's storage on Azure, through pyarrow, against Microsoft's own emulator."""

import base64
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyarrow import fs

from tune_policies.storage.arrow import from_arrow

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("azurite-blob"), reason="needs npm's azurite"),
]


@pytest.fixture
def azure():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    key, host = base64.b64encode(b"made-up").decode(), f"127.0.0.1:{port}"
    flags = "--inMemoryPersistence --skipApiVersionCheck --loose --silent --disableTelemetry"
    with subprocess.Popen(
        ["azurite-blob", "--blobPort", str(port), *flags.split()],
        env={**os.environ, "AZURITE_ACCOUNTS": f"account:{key}"},
        stdout=subprocess.PIPE,
    ) as server:
        try:
            assert any(b"listens" in line for line in server.stdout)
            filesystem = fs.AzureFileSystem(
                "account",
                account_key=key,
                blob_storage_authority=host,
                dfs_storage_authority=host,
                blob_storage_scheme="http",
                dfs_storage_scheme="http",
            )
            filesystem.create_dir("runs")
            yield filesystem
        finally:
            server.kill()


def test_a_record_is_never_empty_while_it_is_replaced(azure):
    store, sizes = from_arrow(azure, "runs/sweep"), set()
    store.write("policies/best.json", b"first")
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(
            lambda: [store.write("policies/best.json", b"later") for _ in range(30)]
        )
        while not writing.done():
            sizes.add(azure.get_file_info("runs/sweep/policies/best.json").size)
        writing.result()
    assert sizes == {5}
    assert store.walk("policies") == {"best.json": 5}
    assert store.url("a") == "abfs://runs@account.dfs.core.windows.net/sweep/a"
