"""Where packages come from: uv's own settings, or pip's where uv has none."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, product, starmap
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

import msgspec

from torchleak.support.errors import Unavailable

_UV_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
_UV_KEYS = ("index-url", "extra-index-url", "no-index")
_PIP_KEYS = (*_UV_KEYS, "find-links", "cert", "client-cert", "trusted-host", "proxy")
_TRUE = ("1", "true", "yes", "on", "y", "t")


def index_settings(neutral_folder: Path) -> tuple[list[str], dict[str, str]]:
    """Arguments and variables for `uv pip install`.

    Addresses travel in variables, since they may hold a password and arguments are public.
    """
    arguments: list[str] = []
    uv = _uv_places()
    if not any(_places_in(*_project_config())):
        # The surrounding project's pins and overrides are not meant for our environments.
        arguments += ["--project", str(neutral_folder)]
    pip = pip_settings()
    from_pip = {
        "SSL_CERT_FILE": certificate_file(pip) or "",
        "SSL_CLIENT_CERT": pip.get("client-cert", ""),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        "HTTPS_PROXY": os.environ.get("https_proxy") or pip.get("proxy", ""),
        "HTTP_PROXY": os.environ.get("http_proxy") or pip.get("proxy", ""),
    }
    if uv.keys().isdisjoint(_UV_KEYS):
        extra_indexes = _existing(pip.get("extra-index-url", "").split())
        from_pip["UV_INDEX_URL"] = pip.get("index-url", "")
        from_pip["UV_EXTRA_INDEX_URL"] = " ".join(extra_indexes)
        if extra_indexes:
            # pip looks in every index; uv would stop at the first that has any torch at all.
            from_pip["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        if "find-links" not in uv:
            from_pip["UV_FIND_LINKS"] = ",".join(_existing(pip.get("find-links", "").split()))
        if pip.get("no-index", "").lower() in _TRUE:
            arguments.append("--no-index")
    return arguments, {
        name: value for name, value in from_pip.items() if value and not os.environ.get(name)
    }


def certificate_file(pip: dict[str, str]) -> str | None:
    """The authorities that pip's settings or its variables name."""
    named = [pip.get("cert", ""), os.environ.get("REQUESTS_CA_BUNDLE", "")]
    return next(iter(_existing(named)), None)


def pip_variables() -> dict[str, str]:
    """With these, and no others of its own, pip looks where `index_settings` sends uv."""
    settings, places = pip_settings(), _uv_places()
    if not places.keys().isdisjoint(_UV_KEYS):
        settings = {k: v for k, v in settings.items() if k not in (*_UV_KEYS, "find-links")}
    for key, found in places.items():
        settings[key] = found[0] if key in ("index-url", "no-index") else " ".join(found)
    return {
        "PIP_CONFIG_FILE": os.devnull,
        **{f"PIP_{key.upper().replace('-', '_')}": value for key, value in settings.items()},
    }


def pip_settings() -> dict[str, str]:
    """What `pip install` would read from its files and variables."""
    # `pip config list` will not do: it sorts by file name, and so loses which file wins.
    from pip._internal.configuration import Configuration
    from pip._internal.exceptions import ConfigurationError

    configuration = Configuration(isolated=False)
    try:
        configuration.load()
    except ConfigurationError as error:
        cause = " ".join(str(error).split())
        raise Unavailable(f"pip's settings cannot be read; mend the file: {cause}") from None
    settings = {}
    for section, name in product(("global", "install", ":env:"), _PIP_KEYS):
        with suppress(ConfigurationError):  # not set
            if value := configuration.get_value(f"{section}.{name}").strip():
                settings[name] = value
    return settings


def _uv_places() -> dict[str, list[str]]:
    """uv's indexes under the names of pip's settings, the one that wins first.

    uv cannot be asked: what `--show-settings` prints has no stable format, and no passwords.
    """
    configs = [_project_config(), *((file.parent, _read_toml(file)) for file in _uv_config_files())]
    places = defaultdict(list)
    for key, place in chain(_places_in_variables(), *starmap(_places_in, configs)):
        places[key].append(place)
    return places


def _places_in_variables() -> Iterator[tuple[str, str]]:
    for variable in _UV_VARIABLES:
        key = "index-url" if variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL") else "extra-index-url"
        for entry in os.environ.get(variable, "").split():
            name, place = entry.split("=", 1) if re.match(r"[\w.-]+=", entry) else ("", entry)
            yield key, _address(place, Path.cwd(), name)
    for place in filter(None, os.environ.get("UV_FIND_LINKS", "").split(",")):
        yield "find-links", _address(place, Path.cwd())


def _places_in(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for index in config.get("index", []):
        if not index.get("explicit"):  # that kind serves only the packages assigned to it
            key = "index-url" if index.get("default") else "extra-index-url"
            address = _address(index.get("url", ""), folder, index.get("name", ""))
            if index.get("format") == "flat":  # an index to uv, but only links to pip
                yield from (("find-links", address), ("extra-index-url", ""))
            else:
                yield key, address
    for section, key in product((config.get("pip", {}), config), (*_UV_KEYS, "find-links")):
        if (value := section.get(key)) is True:
            yield key, "1"
        elif value:
            listed = value if isinstance(value, list) else [value]
            yield from ((key, _address(place, folder)) for place in listed)


def _address(place: str, folder: Path, index_name: str = "") -> str:
    """As a URL, with the login that uv takes from the variables named after the index."""
    if "://" not in place:
        return (folder / place).absolute().as_uri()
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", index_name).upper()
    login = [quote(os.environ.get(f"{prefix}_{part}", ""), "") for part in ("USERNAME", "PASSWORD")]
    return place.replace("://", f"://{':'.join(login)}@", 1) if any(login) else place


def _uv_config_files() -> Iterator[Path]:
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        yield Path(chosen)
    elif not _uv_config_is_off():
        user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
        yield from (Path(folder, "uv", "uv.toml") for folder in (user, *system, "/etc"))


def _project_config() -> tuple[Path, dict[str, Any]]:
    if _uv_config_is_off() or os.environ.get("UV_CONFIG_FILE"):
        return Path.cwd(), {}
    for folder in (Path.cwd(), *Path.cwd().parents):
        pyproject = _read_toml(folder / "pyproject.toml")
        if config := _read_toml(folder / "uv.toml") or pyproject.get("tool", {}).get("uv"):
            return folder, dict(config)
    return Path.cwd(), {}


def _uv_config_is_off() -> bool:
    return os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(file.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError):
        return {}


def _existing(locations: list[str]) -> list[str]:
    """pip passes over a local folder that is not there; uv would fail on it."""
    kept = []
    for location in map(os.path.expanduser, locations):
        parts = urlsplit(location)
        remote = parts.scheme not in ("", "file")
        if remote or os.path.exists(url2pathname(parts.path) if parts.scheme else location):
            kept.append(location)
    return kept
