"""The soak's clients. A request counts as sent once its whole head has been written."""

import asyncio
import contextlib
import json
import socket
import struct
from collections import Counter

import h11

MAX_BODY = 64 * 1024
STALL_TIMEOUT_S = 1
# Far beyond every timeout that the soak gives tailrace.
PATIENCE_S = 30
CHAT = "/v1/chat/completions"


class Connection:
    def __init__(self, sock):
        self.sock = sock

    async def send(self, data):
        await asyncio.get_running_loop().sock_sendall(self.sock, data)

    async def receive(self):
        return await asyncio.get_running_loop().sock_recv(self.sock, 65536)

    async def read_answer(self):
        """Whether the answer came whole, and the connection may be used again."""
        http = h11.Connection(h11.CLIENT)
        http.send(h11.Request(method="GET", target="/", headers=[("Host", "soak")]))
        http.send(h11.EndOfMessage())
        try:
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await self.receive())
        except h11.RemoteProtocolError:
            return False
        return http.their_state is h11.DONE


class Traffic:
    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._address = (host, int(port))
        self.sent = []
        self.visits = Counter()
        self.stuck = []

    async def run_client(self, rng, stop):
        weights = {
            self.stream: 300,
            self.plain: 150,
            self.keep_alive: 100,
            self.http_1_0: 80,
            self.refused: 120,
            self.leave_in_head: 40,
            self.leave_in_body: 50,
            self.leave_while_waiting: 60,
            self.leave_in_answer: 100,
            self.stall: 4,
        }
        while not stop.is_set():
            (visit,) = rng.choices(list(weights), list(weights.values()))
            await self._visit(visit, rng)
            await asyncio.sleep(rng.uniform(0, 0.4))

    async def _visit(self, visit, rng):
        self.visits[visit.__name__] += 1
        with socket.socket() as sock:
            sock.setblocking(False)
            if rng.random() < 0.5:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            try:
                async with asyncio.timeout(PATIENCE_S):
                    await asyncio.get_running_loop().sock_connect(sock, self._address)
                    # A reset is how tailrace shows some breaks.
                    with contextlib.suppress(ConnectionError):
                        await visit(Connection(sock), rng)
            except TimeoutError:
                self.stuck.append(visit.__name__)

    async def _ask(self, connection, body, path=CHAT, version="1.1", headers=None):
        request_id = f"soak-{len(self.sent)}"
        self.sent.append(request_id)
        fields = {
            "Host": "soak",
            "X-Request-Id": request_id,
            "Content-Type": "application/json",
            "Content-Length": len(body),
        } | (headers or {})
        lines = [f"POST {path} HTTP/{version}", *(f"{name}: {value}" for name, value in fields.items())]
        await connection.send("\r\n".join([*lines, "", ""]).encode() + body)

    async def stream(self, connection, rng):
        await self._ask(connection, prompt(rng, stream=True), rng.choice([CHAT, "/v1/completions"]))
        await connection.read_answer()

    async def plain(self, connection, rng):
        await self._ask(connection, prompt(rng))
        await connection.read_answer()

    async def keep_alive(self, connection, rng):
        for _ in range(rng.randint(2, 5)):
            await self._ask(connection, prompt(rng, stream=rng.random() < 0.5))
            if not await connection.read_answer():
                return

    async def http_1_0(self, connection, rng):
        await self._ask(connection, prompt(rng, stream=rng.random() < 0.7), version="1.0")
        await connection.read_answer()

    async def refused(self, connection, rng):
        flaws = [
            {"path": "/not-relayed"},
            {"headers": {"Content-Type": "text/plain"}},
            {"headers": {"Content-Length": MAX_BODY + 1}},
        ]
        await self._ask(connection, prompt(rng), **rng.choice(flaws))
        await connection.read_answer()

    async def leave_in_head(self, connection, rng):
        head = f"POST {CHAT} HTTP/1.1\r\nHost: soak\r\n".encode()
        await connection.send(head[: rng.randrange(len(head))])
        await asyncio.sleep(rng.uniform(0, 0.05))

    async def leave_in_body(self, connection, rng):
        await self._ask(connection, b"", headers={"Content-Length": 5000, "Expect": "100-continue"})
        await connection.receive()
        await connection.send(b" " * rng.randrange(5000))

    async def leave_while_waiting(self, connection, rng):
        """In the queue, before the worker's head, or before its first token."""
        await self._ask(connection, prompt(rng, stream=rng.random() < 0.5, pace=0.5, max_tokens=2))
        await asyncio.sleep(rng.uniform(0.1, 0.4))

    async def leave_in_answer(self, connection, rng):
        body = prompt(rng, stream=True, max_tokens=10)
        await self._ask(connection, body, version=rng.choice(["1.0", "1.1"]))
        for _ in range(rng.randint(1, 5)):
            # On a busy machine, a few reads can hold the whole answer, and then no more comes.
            if b"error" in (data := await connection.receive()) or data.endswith(b"0\r\n\r\n"):
                return

    async def stall(self, connection, rng):
        """Stops reading, and leaves either before tailrace cuts it or after."""
        await self._ask(connection, prompt(rng, stream=True, pace=0, max_tokens=1_000_000))
        await asyncio.sleep(rng.uniform(0.5, 4) * STALL_TIMEOUT_S)


def prompt(rng, **fields):
    document = {
        "model": "stub",
        "messages": [{"role": "user", "content": "word " * rng.randrange(2000)}],
        "max_tokens": rng.randint(1, 15),
        "pace": 0.025,
        "stream_options": {"include_usage": rng.random() < 0.5},
    }
    return json.dumps(document | fields).encode()
