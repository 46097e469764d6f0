"""What the user's client sends today, and what a configuration changes in that."""

from collections.abc import Mapping
from typing import Any

from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.knobs import knob
from tuner.models.variants import Variants
from tuner.workload.request import Request
from tuner.workload.workload import Workload

SEED = 1


def users_config(
    names: list[str], variants: Variants, workload: Workload, settings: Mapping[str, str]
) -> Config:
    options = variants.model.parameters | workload.client_options
    names = [*names, *(implied.switch for name in names for implied in knob(name).implies)]
    config = {name: configs.from_user(name, options, settings) for name in names}
    return config | {"quantization": variants.own}


def changed_variables(config: Config, own: Config) -> dict[str, str]:
    return configs.server_variables(configs.changes(config, own))


def request_body(
    workload: Workload,
    config: Config,
    naming: dict[str, Any],
    what: Request | str,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """`naming` has the fields that choose the model."""
    request = Request({"prompt": what}, "") if isinstance(what, str) else what
    body: dict[str, Any] = workload.as_sent(request) | naming | configs.client_fields(config)
    merged = {"seed": SEED, **body["options"], **configs.request_options(config), **options}
    # Applications count on an embedding's input being cut to what the model can take.
    # A conversation may count on losing its old messages, and its tokens are counted instead.
    is_cut = request.route.embeds or (request.is_chat and workload.conversations)
    return body | {"options": merged} | ({} if is_cut else {"truncate": False})
