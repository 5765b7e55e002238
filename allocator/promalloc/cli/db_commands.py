import click


@click.command()
def db() -> None:
    pass
