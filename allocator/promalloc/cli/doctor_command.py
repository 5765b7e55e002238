import click


@click.command()
def doctor() -> None:
    raise NotImplementedError
