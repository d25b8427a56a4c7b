import grpc

from skerry._pem import read_certificates
from skerry_common import public_tls, serving, web
from skerry_common.calling import dial, dial_public
from skerry_common.settings import Settings, reachable, split_address
from skerry_services.e2b import application
from skerry_services.e2b.upstream import Api


def dial_api(address: str, settings: Settings) -> grpc.aio.Channel:
    """The API has the same certificate as this service, which need not name its inner address."""
    if (public := public_tls.Files.of(settings)) is None:
        return dial(f"dns:///{address}")
    roots = read_certificates(settings.ca_file, "ca_file") if settings.ca_file else None
    return dial_public(address, roots, public.name_for(split_address(address)[0]))


async def main(service: serving.Service) -> None:
    settings = service.settings
    address = settings.api_address or reachable(settings.api_listen)
    api = Api(f"{settings.scheme}://{address}", dial_api(address, settings))
    service.resources.push_async_callback(api.close)
    listeners = {settings.e2b_address: public_tls.server_context(settings)}
    if (own := public_tls.Files.of_e2b(settings)) and settings.e2b_tls_listen:
        listeners[settings.e2b_tls_listen] = own.server_context()
    await web.serve(service.resources, application.build(api, settings.e2b_ports_domain), listeners)
    await service.listen_locally("e2b")
    await service.ready()


serving.run("e2b", main)
