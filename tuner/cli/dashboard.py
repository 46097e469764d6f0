import click

from tuner.cli.shared import storage_option
from tuner.core.errors import BadInput


@click.command("dashboard")
@storage_option
@click.option("--port", type=click.IntRange(1, 65535), default=8080, show_default=True)
def command(storage: str, port: int) -> None:
    """Browse the studies in optuna-dashboard, on loopback.

    \b
    Example:
      tune dashboard --port 8080
    """
    import optuna_dashboard

    from tuner.study.storage import Storage

    with Storage(storage).opened() as opened:
        try:
            optuna_dashboard.run_server(opened.database, host="127.0.0.1", port=port)
        except OSError as error:
            raise BadInput(
                f"Can't listen on port {port}: {error.strerror}. Choose another with --port."
            ) from error
