"""HTTP: the routes, who may use them, and the sending of answers as they come."""

import asyncio
import hmac
import ipaddress
import json
import sys
import time
import traceback
from collections.abc import AsyncIterator, Iterable
from urllib.parse import quote, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from metalrt._server import anthropic, fields, openai
from metalrt._server.engine import Engine, Update
from metalrt._server.fields import ApiError
from metalrt._server.service import Json, Reply, Service

MAX_QUEUED = 256  # requests, beyond one for each sequence
KEEP_ALIVE = 2.0  # seconds of silence in a stream

_REPLIES: dict[str, type[Reply]] = {
    "/v1/chat/completions": openai.ChatCompletion,
    "/v1/completions": openai.Completion,
    "/v1/messages": anthropic.Message,
}
_COUNT = "/v1/messages/count_tokens"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _encoded(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class _Exchange:
    """One request, and the response to it: a body of JSON, or server-sent events."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.path: str = scope["path"]
        self.status, self.streaming, self.note = 200, False, ""

    async def body(self) -> bytes:
        data, declared = bytearray(), int(self.request.headers.get("content-length", 0))
        async for piece in self.request.stream():
            data += piece
            if max(len(data), declared) > fields.MAX_BODY:
                raise ApiError(413, f"is over {fields.MAX_BODY} bytes", "body")
        return bytes(data)

    async def respond(self, body: Json) -> None:
        response = Response(_encoded(body), self.status, media_type="application/json")
        await response(self.request.scope, self.request.receive, self._send)

    async def stream(self, events: Iterable[Json | str], last: bool = False) -> None:
        """Sends events. With none it sends a comment, which keeps the connection alive."""
        if not self.streaming:
            self.streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        text = ""
        for event in events:
            if isinstance(event, dict) and "type" in event:
                text += f"event: {event['type']}\n"
            text += f"data: {event if isinstance(event, str) else _encoded(event)}\n\n"
        body = (text or ": keep-alive\n\n").encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def fail(self, error: ApiError) -> None:
        theirs = self.path.startswith("/v1/messages") or "anthropic-version" in self.request.headers
        body, self.status = (anthropic if theirs else openai).error_body(error), error.status
        await (self.stream([body], last=True) if self.streaming else self.respond(body))


class App:
    """The ASGI application.

    Args:
        key: If there is one, every request but `/health` must carry it.
        local_name: On loopback, the name that it listens under. Requests for another host are then
            refused, as are those from a web page elsewhere, which a browser would send unasked.
    """

    def __init__(
        self, service: Service, engine: Engine, key: str | None, local_name: str | None
    ) -> None:
        self._service, self._engine, self._key, self._local_name = service, engine, key, local_name
        self._created, self._requests = int(time.time()), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, started = _Exchange(scope, receive, send), time.perf_counter()
        try:
            self._check_sender(exchange)
            await self._route(exchange)
        except ApiError as error:
            await exchange.fail(error)
        except ClientDisconnect:
            exchange.status = 499
        except Exception as error:
            traceback.print_exc()
            await exchange.fail(ApiError(500, f"{type(error).__name__}: {error}"))
        line = f"{scope['method']} {quote(exchange.path)[:80]} {exchange.status}{exchange.note}"
        print(f"{line}, {time.perf_counter() - started:.2f} s", file=sys.stderr, flush=True)

    def _is_local(self, url: str) -> bool:
        try:
            name = urlsplit(url).hostname or ""
            return name in ("localhost", self._local_name) or is_loopback(name)
        except ValueError:
            return False

    def _check_sender(self, exchange: _Exchange) -> None:
        headers = exchange.request.headers
        for name, scheme in (("Host", "//"), ("Origin", "")):
            if self._local_name and name in headers and not self._is_local(scheme + headers[name]):
                raise ApiError(403, "must name this machine's loopback", name)
        if self._key and exchange.path != "/health":
            bearer = headers.get("authorization", "").partition(" ")[2]
            keys = [key.encode("latin-1") for key in (bearer, headers.get("x-api-key", ""))]
            if not any(hmac.compare_digest(key, self._key.encode()) for key in keys):
                raise ApiError(401, "the API key is missing or wrong")

    async def _route(self, exchange: _Exchange) -> None:
        path, engine = exchange.path, self._engine
        posted = path in _REPLIES or path == _COUNT
        if not posted and path != "/health" and not f"{path}/".startswith("/v1/models/"):
            raise ApiError(404, "there is no such route")
        if exchange.request.method != (method := "POST" if posted else "GET"):
            raise ApiError(405, f"this route takes {method}")
        if path == "/health":
            load = {"running": len(engine.running), "waiting": len(engine.waiting)}
            return await exchange.respond({"status": "ok", **load})
        if not posted:
            return await exchange.respond(self._models(path[len("/v1/models/") :]))
        if self._requests >= engine.sequences + MAX_QUEUED:
            raise ApiError(429, f"{MAX_QUEUED} requests are waiting already")
        self._requests += 1
        try:
            body = await exchange.body()
            read = _REPLIES.get(path, anthropic.count_tokens)
            # Templates and tokenizers take long enough to hold up the other streams.
            reply = await run_in_threadpool(lambda: read(self._service, fields.parse(body)))
            if isinstance(reply, Reply):
                await self._answer(exchange, reply)
            else:
                await exchange.respond(reply)
        finally:
            self._requests -= 1

    def _models(self, asked: str) -> Json:
        """The list of models, or the one of that name, with the fields of both APIs."""
        name, created = asked or self._service.name, self._created
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
        model: Json = {"id": name, "object": "model", "created": created, "owned_by": "metalrt"}
        model |= {"type": "model", "display_name": name, "created_at": date, "lifecycle": "active"}
        model |= {"max_input_tokens": self._service.context}
        page = {"has_more": False, "first_id": name, "last_id": name}
        return model if asked else {"object": "list", "data": [model], **page}

    async def _answer(self, exchange: _Exchange, reply: Reply) -> None:
        def cancel(_: object = None) -> None:
            for job in reply.jobs:
                job.cancelled = True

        # The body has been read, so all that can still arrive is the client's leaving.
        left = asyncio.ensure_future(exchange.request.receive())
        left.add_done_callback(cancel)
        joined = {job: Update(job, ended=True) for job in reply.jobs}
        try:
            async for updates in self._updates(reply):
                if reply.streams:
                    # The status waits for the first of these, so an early failure still sets it.
                    events = [] if exchange.streaming else list(reply.opening())
                    await exchange.stream(events + [e for u in updates for e in reply.events(u)])
                else:
                    for update in updates:
                        joined[update.job].parts += update.parts
                        joined[update.job].logprobs += update.logprobs
            if reply.streams:
                await exchange.stream(reply.closing(), last=True)
            else:
                await exchange.respond(reply.whole(joined))
        finally:
            cancel()
            left.cancel()
            exchange.note = ": prompt {} ({} cached), answer {}".format(*reply.counts())

    async def _updates(self, reply: Reply) -> AsyncIterator[list[Update]]:
        """Runs the jobs, and yields all the updates that have come, or none after a silence."""
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Update]()
        self._engine.submit(reply.jobs, lambda u: loop.call_soon_threadsafe(arrived.put_nowait, u))
        unfinished = len(reply.jobs)
        while unfinished:
            try:
                async with asyncio.timeout(KEEP_ALIVE):
                    updates = [await arrived.get()]
            except TimeoutError:
                updates = []
            updates += [arrived.get_nowait() for _ in range(arrived.qsize())]
            for update in updates:
                if update.ended and update.job.error:
                    raise update.job.error
                unfinished -= update.ended
            yield updates
