import click


@click.command()
def usage() -> None:
    pass
