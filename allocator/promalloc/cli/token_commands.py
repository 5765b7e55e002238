import click


@click.command()
def tokens() -> None:
    pass
