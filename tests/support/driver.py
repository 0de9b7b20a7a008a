"""What a test on an event loop asks of tailrace, whether that runs in this process or in its own."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support import wire
from tests.support.client import Client, fetch
from tests.support.waiting import PATIENCE_S, until

HELD = ("tailrace_requests_inflight", "tailrace_requests_queued", "tailrace_body_bytes")


class Driver:
    def __init__(self, log, worker):
        self.log = log
        self.worker = worker
        self.address = self.admin_address = None
        self._clients = []

    async def wait_log(self, count=1, **fields):
        """The `count`th log line with these fields, earlier lines included."""
        raise NotImplementedError

    async def wait_listening(self):
        listening = await self.wait_log(event="listening")
        self.address, self.admin_address = listening["address"], listening["admin_address"]

    async def request_line(self, count=1, **fields):
        return await self.wait_log(count, event="request", **fields)

    async def verdict(self, count=1, **fields):
        line = await self.request_line(count, **fields)
        return line["status"], line["outcome"], line["reason"]

    async def connect(self, address=None, **options):
        """A client that is closed when the test ends."""
        self._clients.append(await Client.connect(address or self.address, **options))
        return self._clients[-1]

    async def send(self, request, **options):
        client = await self.connect(**options)
        await client.send(request)
        return client

    async def fetch(self, request):
        return await fetch(self.address, request)

    async def begin(self, request=None, **options):
        """Sends a request, and returns its client and its call once the worker has it."""
        client = await self.send(request or wire.post(), **options)
        return client, await self.worker.next_call()

    async def begin_stream(self, request=None, head=wire.STREAM_HEAD, **options):
        """As `begin`, and the response too, once the worker's head has reached the client."""
        client, call = await self.begin(request, **options)
        call.send(head)
        return client, call, await client.read_head()

    async def relay(self, request, answer):
        """One whole exchange: what the worker got and what the client got."""
        client, call = await self.begin(request)
        call.send(answer)
        return call, await client.read_response(call.method)

    async def admin(self, path):
        return await fetch(self.admin_address, wire.get(path))

    async def post(self, target):
        return await fetch(self.admin_address, wire.request_head("POST", target))

    async def begin_post(self, target):
        """A client of the admin port, whose answer is read later."""
        return await self.send(wire.request_head("POST", target), address=self.admin_address)

    async def status(self, query=""):
        return (await self.admin(f"/status{query}")).json()

    async def wait_status(self, **fields):
        async def reached():
            return (await self.status()).items() >= fields.items()

        await until(reached, f"/status to show {fields}")

    async def samples(self, names=""):
        """Parsing is slow, so only the lines that start with one of these names are."""
        lines = (await self.admin("/metrics")).body.decode().splitlines(keepends=True)
        text = "".join(line for line in lines if line.startswith(names))
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        samples = await self.samples(name)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    async def wait_metric(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await until(reached, f"{name}{labels or ''} to be {value}")

    async def wait_idle(self, timeout=PATIENCE_S):
        """Fails unless every slot, queue place, body byte and worker connection is let go."""
        held = {}

        async def idle():
            held.update({sample.name: sample.value for sample in await self.samples(HELD)})
            held["worker connections"] = sum(
                not (call.closed or call.is_answered) for call in self.worker.calls
            )
            return not any(held[name] for name in (*HELD, "worker connections"))

        await until(idle, lambda: f"leaked slots to be freed: {held}", timeout)

    def close_clients(self):
        for client in self._clients:
            client.close()
