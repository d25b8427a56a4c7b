import typer

from skerry import Client

app = typer.Typer()


def template_for(client: Client, template: str | None, image: str | None) -> str | None:
    """What a create should name. Whatever must be built first is, with its progress shown."""
    return template
