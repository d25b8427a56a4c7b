"""One request, from its judgement to the end of its response."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from skerry_common.rules import Rule
from skerry_gateway import limits, secrets
from skerry_gateway.dialer import Dialer
from skerry_gateway.http import scrubbing, vetting
from skerry_gateway.http.messages import (
    Headers,
    Link,
    Request,
    Respond,
    Response,
    StaleLinkError,
    page,
)
from skerry_gateway.http.upstreams import Upstreams
from skerry_gateway.http.vetting import MisdirectedError, Vetted
from skerry_gateway.leases import Leases
from skerry_gateway.policy import Destination, Opening, Speech
from skerry_gateway.refusal import Refusal, UpstreamError
from skerry_gateway.sandbox import Sandbox
from skerry_gateway.secrets import Secret
from skerry_gateway.spool import Attempt

_SAFE_TO_REPEAT = (b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE")
# Alt-Svc would send the client to try QUIC.
_NOT_FOR_THE_GUEST = frozenset(
    (
        b"connection",
        b"keep-alive",
        b"proxy-connection",
        b"transfer-encoding",
        b"upgrade",
        b"alt-svc",
    )
)
# A stream is checked for each value that its secrets have had, and ended when that is too many.
_MAX_NEEDLES = 1024
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


@dataclass(slots=True)
class _Plan:
    """A request that the policy allows."""

    vetted: Vetted
    attempt: Attempt
    destination: Destination
    used: list[tuple[Secret, Rule]] = field(default_factory=list)
    # What is set in place of the guest's own: by its secrets, and by the header rules.
    headers: Headers = field(default_factory=list)
    # Of every secret for this host, whether this request gets it or not.
    needles: set[bytes] = field(default_factory=set)
    link: Link | None = None
    is_recorded: bool = False


class Exchanges:
    """Serves the requests of one connection."""

    def __init__(
        self, sandbox: Sandbox, opening: Opening, dialer: Dialer, leases: Leases, is_http2: bool
    ) -> None:
        self._sandbox = sandbox
        self._opening = opening
        self._leases = leases
        self._upstreams = Upstreams(sandbox, opening, dialer, is_http2)
        self._uses_tls = opening.speech == Speech.TLS
        self._protocol = "https" if self._uses_tls else "http"
        self._is_http2 = is_http2
        self._host = opening.name or str(opening.address)

    @contextmanager
    def open(self) -> Iterator[None]:
        try:
            with self._sandbox.only_while(self._upstreams.are_allowed):
                yield
        finally:
            self._upstreams.close()

    async def serve(self, request: Request, respond: Respond) -> None:
        sandbox, plan, host = self._sandbox, None, self._host
        try:
            vetted = vetting.vet(request, self._opening)
            host = vetted.host
            await sandbox.wallet.until_settled()
            plan = self._judge(vetted, self._attempt(request, host))
            with sandbox.only_while(lambda: self._bring_up_to_date(plan)):
                await self._forward(plan, request, respond)
        except Refusal as refusal:
            host = refusal.host if isinstance(refusal, MisdirectedError) else host
            if not (plan and isinstance(refusal, UpstreamError)):
                await sandbox.record_deny(self._attempt(request, host), refusal)
            elif not plan.is_recorded:
                await sandbox.record_allow(plan.attempt, plan.destination.rule, refusal.detail)
            if sandbox.resets_refused and refusal.status == 403:
                raise ConnectionAbortedError from None
            await respond(page(host, refusal))

    def admit_stream(self) -> bool:
        has_room = self._sandbox.streams < limits.MAX_STREAMS
        self._sandbox.streams += has_room
        return has_room

    def dismiss_stream(self) -> None:
        self._sandbox.streams -= 1

    async def refuse_unread(self, detail: str) -> Response:
        refusal = Refusal(400, detail)
        attempt = Attempt(self._protocol, self._host, self._opening.port)
        await self._sandbox.record_deny(attempt, refusal)
        return page(self._host, refusal)

    def _attempt(self, request: Request, host: str) -> Attempt:
        """A target of any other form could hold a password, so only a plain path is kept."""
        path = request.target.partition(b"?")[0].partition(b"#")[0]
        return Attempt(
            *(self._protocol, host, self._opening.port, request.method.decode("latin-1")),
            path.decode("latin-1") if path.startswith(b"/") else "",
        )

    def _judge(self, vetted: Vetted, attempt: Attempt) -> _Plan:
        name, port, action = vetted.name, self._opening.port, vetted.action
        destination = self._sandbox.policy.judge_request(self._opening, name, action)
        plan = _Plan(vetted, attempt, destination)
        if name and self._sandbox.wallet.names:
            bound = self._sandbox.wallet.leased_for(name)
            plan.needles.update(*(secret.needles for secret in bound))
            if self._uses_tls:
                plan.used = secrets.choose(bound, name, port, action, vetted.headers)
        if name and self._uses_tls and (host := self._sandbox.header_rules.host_for(name)):
            plan.headers, used = self._sandbox.header_rules.fill(host, self._sandbox.wallet.held)
            taken = [vetting.fold(header) for header, _ in plan.headers]
            plan.used = [each for each in plan.used if vetting.fold(each[0].header) not in taken]
            plan.used += [(secret, host) for secret in used]
        plan.headers += [(each.header, each.header_value) for each, _ in plan.used if each.header]
        return plan

    def _bring_up_to_date(self, plan: _Plan) -> bool:
        """After a change of policy or secrets. Returns False if the request cannot go on."""
        name, port, action = plan.vetted.name, self._opening.port, plan.vetted.action
        policy, wallet = self._sandbox.policy, self._sandbox.wallet
        try:
            now = policy.judge_request(self._opening, name, action)
        except Refusal:
            return False
        # One that went to an address of the guest's choosing cannot go on under a rule for a name.
        if plan.destination.address and not now.address and not policy.by_address(self._opening):
            return False
        is_stricter = now.is_public_only and not plan.destination.is_public_only
        if is_stricter and not (plan.link and self._upstreams.suits(plan.link, now)):
            return False
        if bound := wallet.for_host(name):
            # Redaction cannot begin in the middle of a response, which may be compressed.
            if not plan.needles or not wallet.is_live or len(plan.needles) > _MAX_NEEDLES:
                return False
            plan.needles.update(*(secret.needles for secret in bound))
        return all(wallet.still_grants(secret, name, port, action) for secret, _ in plan.used)

    async def _forward(self, plan: _Plan, request: Request, respond: Respond) -> None:
        outgoing = self._rewrite(plan, request)
        can_repeat = isinstance(request.body, bytes) and request.method in _SAFE_TO_REPEAT
        for is_last_try in (not can_repeat, True):
            link = plan.link = await self._upstreams.acquire(
                plan.destination, fresh=plan.is_recorded
            )
            has_answer = False
            try:
                if not plan.is_recorded:
                    await self._account_for(plan)
                async with link.exchange(outgoing) as response:
                    response = self._clean(plan, response)
                    has_answer = True
                    await respond(response)
                return
            except OSError as error:
                if has_answer:
                    raise
                if is_last_try or not isinstance(error, StaleLinkError):
                    raise UpstreamError("it gave no valid answer") from None
            finally:
                self._upstreams.release(link)

    async def _account_for(self, plan: _Plan) -> None:
        """Comes once the upstream is verified, and before it is sent anything."""
        if plan.used:
            await self._leases.take_use(self._sandbox.id, [secret for secret, _ in plan.used])
            for secret, binding in plan.used:
                await self._sandbox.record_use(plan.attempt, secret, binding)
        await self._sandbox.record_allow(plan.attempt, plan.destination.rule)
        plan.is_recorded = True

    def _rewrite(self, plan: _Plan, request: Request) -> Request:
        vetted = plan.vetted
        headers, path = vetted.headers, vetted.path
        # Where a rule has judged the path, the upstream is sent the reading that was judged.
        if (
            any(binding.path for _, binding in plan.used)
            or self._sandbox.policy.reads_paths(vetted.name, self._opening.port)
        ) and (judged := vetted.action.read_path):
            path = judged.strict.encode()
        if plan.needles:
            headers = scrubbing.ask_for_readable(headers)
        if plan.headers:
            replaced = [vetting.fold(header) for header, _ in plan.headers]
            headers = [each for each in headers if vetting.fold(each[0]) not in replaced]
            headers += plan.headers
        if vetted.is_websocket:
            headers = headers + _UPGRADE
        elif vetted.takes_trailers and self._is_http2:
            headers = [*headers, (b"TE", b"trailers")]
        return Request(request.method, path + vetted.query, headers, request.body)

    def _clean(self, plan: _Plan, response: Response) -> Response:
        response.headers = _end_to_end(response.headers)
        if plan.needles:
            response = scrubbing.scrub(response, plan.needles)
        if response.upstream:
            response.headers += _UPGRADE
        return response


def _end_to_end(headers: Headers) -> Headers:
    names = [name.lower() for name, _ in headers]
    # Chunking overrides a length, and the body has been read by it.
    dropped = _NOT_FOR_THE_GUEST
    if b"transfer-encoding" in names:
        dropped |= {b"content-length"}
    return [header for name, header in zip(names, headers, strict=True) if name not in dropped]
