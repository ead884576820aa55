"""`torchleak preview`: serves html/ on the loopback address."""

import argparse
import contextlib
import sys
import webbrowser

from torchleak.cli.console import say
from torchleak.cli.folders import add_results_option, add_site_option
from torchleak.site.folder import is_site
from torchleak.support.server import USUAL_PORT, open_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=_port, help=f"default: {USUAL_PORT}, or any free one if that is taken")
    add("--browser", action="store_true", help="open the site in a web browser")
    add_results_option(parser, must_exist=True)
    add_site_option(parser)


def run(options: argparse.Namespace) -> int:
    with open_server(options.html, options.port) as server:
        if not is_site(options.html):
            from torchleak.site.build import publish  # slow to import

            publish(options.results, options.html)
        say(f"Serving {options.html} at {server.url}")
        say("Ctrl-C stops it. After new measurements, run `torchleak publish` and reload.", "dim")
        sys.stdout.flush()
        if options.browser:
            webbrowser.open(server.url)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()
    return 0


def _port(text: str) -> int:
    if not text.isdecimal() or len(text) > 5 or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
