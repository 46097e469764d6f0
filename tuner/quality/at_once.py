"""Asking as several clients do, since requests that are answered together round otherwise."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tuner.ollama.client import Client

Item = TypeVar("Item")
Given = TypeVar("Given")


def at_once(client: Client, ask: Callable[[Item], Given], items: Sequence[Item]) -> list[Given]:
    if len(items) == 1:
        return [ask(items[0])]
    with ThreadPoolExecutor(len(items)) as pool:
        try:
            return list(pool.map(ask, items))
        except KeyboardInterrupt:
            client.hang_up()  # The pool would otherwise wait for every answer.
            raise
