"""Serves a folder of pages to this machine alone."""

import functools
import sys
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from torchleak.support.errors import UsageError

USUAL_PORT = 8080
_LOOPBACK = "127.0.0.1"


class SiteServer(ThreadingHTTPServer):
    # asv's grid asks for all of its graphs at once.
    request_queue_size = 64

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.server_port}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a tab was closed
            super().handle_error(request, client_address)


class _Handler(SimpleHTTPRequestHandler):
    def send_head(self) -> Any:
        if "%00" in self.path or "\0" in self.path:  # would raise in `open`
            return self.send_error(HTTPStatus.NOT_FOUND)
        return super().send_head()

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")  # a reload shows the latest publish
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def open_server(folder: Path, port: int | None) -> SiteServer:
    handler = functools.partial(_Handler, directory=str(folder))
    try:
        return SiteServer((_LOOPBACK, USUAL_PORT if port is None else port), handler)
    except (OSError, OverflowError) as error:
        if port is None:
            return open_server(folder, 0)
        cause = getattr(error, "strerror", error)
        raise UsageError(
            f"cannot listen on port {port}: {cause}. Choose another with --port."
        ) from None
