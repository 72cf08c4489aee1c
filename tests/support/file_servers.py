"""Real FTP and SFTP servers on loopback, over one folder."""

import asyncio
import socket
import threading
from collections import namedtuple
from contextlib import contextmanager

from support.loopback import KEY, SECRET

Served = namedtuple("Served", "uri hang_up connected")


@contextmanager
def ftp(folder):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    clients, done = [], threading.Event()

    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

        def on_connect(self):
            clients.append(self.socket)

    def serve():
        while not done.is_set():
            server.serve_forever(timeout=0.01, blocking=False, handle_exit=False)

    def hang_up():
        for client in clients:
            if client.fileno() != -1:
                client.shutdown(socket.SHUT_RDWR)

    Handler.authorizer.add_user(KEY, SECRET, str(folder), perm="elradfmw")
    server = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    thread = threading.Thread(target=serve)
    thread.start()
    try:
        uri = f"ftp://{KEY}:{SECRET}@127.0.0.1:{server.address[1]}"
        yield Served(uri, hang_up, lambda: any(client.fileno() != -1 for client in clients))
    finally:
        done.set()
        thread.join()
        server.close_all()


@contextmanager
def sftp(folder):
    import asyncssh

    clients, loop = [], asyncio.new_event_loop()

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            clients.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == (KEY, SECRET)

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(folder)),
        )

    async def abort():
        for client in clients:
            client.abort()
            await client.wait_closed()

    def hang_up():
        asyncio.run_coroutine_threadsafe(abort(), loop).result()

    server = loop.run_until_complete(listen())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        uri = f"sftp://{KEY}:{SECRET}@127.0.0.1:{server.get_port()}"
        yield Served(uri, hang_up, lambda: not all(client.is_closed() for client in clients))
    finally:
        hang_up()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()
