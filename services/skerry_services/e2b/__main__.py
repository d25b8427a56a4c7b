import ssl

from skerry_common import serving, web
from skerry_common.settings import reachable
from skerry_common.tls import E2B_CHAIN_FILE
from skerry_services.e2b import application
from skerry_services.e2b.upstream import Api


async def main(service: serving.Service) -> None:
    settings = service.settings
    api = Api(settings.api_address or reachable(settings.api_listen))
    service.resources.push_async_callback(api.close)
    listeners: dict[str, ssl.SSLContext | None] = {settings.e2b_address: None}
    if settings.e2b_tls_listen:
        context = listeners[settings.e2b_tls_listen] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(service.layout.state("e2b") / E2B_CHAIN_FILE)
    await web.serve(service.resources, application.build(api, settings.e2b_ports_domain), listeners)
    await service.listen_locally("e2b")
    await service.ready()


serving.run("e2b", main)
