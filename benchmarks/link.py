"""A link of limited bandwidth in front of a server, shared by all its connections.

`python link.py HOST PORT BYTES_PER_SECOND` prints the local port that leads there.
"""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

_PACKET = 64_000


@contextmanager
def limited(url, bytes_per_second):
    """Gives the URL of a link to this server. The link has a process of its own."""
    server = urlsplit(url)
    command = [sys.executable, __file__, server.hostname, str(server.port), str(bytes_per_second)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"{server.scheme}://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


async def serve(host, port, rate):
    free_at = {"up": 0.0, "down": 0.0}

    async def carry(reader, writer, way):
        with suppress(OSError):
            while data := await reader.read(_PACKET):
                # The link may catch up on the few milliseconds that a sleep overruns.
                free_at[way] = max(free_at[way], time.monotonic() - 0.005) + len(data) / rate
                await asyncio.sleep(free_at[way] - time.monotonic())
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(reader, writer):
        servers_reader, servers_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(
            carry(reader, servers_writer, "up"), carry(servers_reader, writer, "down")
        )

    listener = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))
