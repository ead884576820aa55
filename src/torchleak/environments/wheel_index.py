"""The wheels of torch in a folder, on a simple index, or on a page of links."""

import base64
import ssl
import urllib.request
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urljoin, urlsplit

from torchleak.environments.indexes import certificate_file, pip_settings
from torchleak.support.errors import Unavailable, UsageError

_SECONDS = 60


def list_wheels(place: str) -> dict[str, str]:
    """Each wheel's path or address, by its file name."""
    unusable = UsageError(f"--wheels {place!r} is neither a folder nor an http address.")
    try:
        parts = urlsplit(place)
    except ValueError:
        raise unusable from None
    if parts.scheme in ("http", "https"):
        return _on_the_web(place)
    folder = Path(urllib.request.url2pathname(parts.path) if parts.scheme == "file" else place)
    if not (folder := folder.expanduser().absolute()).is_dir():
        raise unusable
    found = {path.name: str(path) for path in sorted(folder.rglob("torch-*.whl"))}
    for page in (folder / "torch" / "index.html", folder / "index.html"):
        if not found and page.is_file():
            links = _wheels_on(page.read_text(errors="replace"), page.as_uri())
            found = {name: _as_path_if_local(link) for name, link in links.items()}
    return found


def _as_path_if_local(link: str) -> str:
    parts = urlsplit(link)
    return urllib.request.url2pathname(parts.path) if parts.scheme == "file" else link


def _on_the_web(address: str) -> dict[str, str]:
    login, _, host = urlsplit(address).netloc.rpartition("@")
    bare = address.replace(f"{login}@", "", 1) if login else address
    context = ssl.create_default_context(cafile=certificate_file(pip_settings()))
    for page in (bare.rstrip("/") + "/torch/", bare):
        request = urllib.request.Request(page, headers={"Accept": "text/html"})
        if login:
            secret = base64.b64encode(unquote(login).encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {secret}")
        try:
            with urllib.request.urlopen(request, timeout=_SECONDS, context=context) as reply:
                found = _wheels_on(reply.read().decode(errors="replace"), reply.url)
        except (OSError, HTTPException, ValueError) as error:
            # A bucket answers 403 for a page that it lacks.
            if page != bare and isinstance(error, HTTPError) and error.code in (403, 404):
                continue
            raise Unavailable(f"cannot read {page} ({error}). Check the address.") from None
        if found:
            own = f"://{login}@{host}/" if login else f"://{host}/"
            return {name: link.replace(f"://{host}/", own, 1) for name, link in found.items()}
    return {}


def _wheels_on(html: str, address: str) -> dict[str, str]:
    found = {}

    class Links(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            link = urljoin(address, dict(attrs).get("href") or "")
            name = unquote(urlsplit(link).path).rpartition("/")[2]
            is_wheel = name.startswith("torch-") and name.endswith(".whl")
            if tag == "a" and is_wheel and "data-yanked" not in dict(attrs):
                found[name] = "".join(link.split())

    Links().feed(html)
    return found
