import json
import shlex
from itertools import count
from pathlib import Path

import pytest

from torchleak.cli.main import main
from torchleak.support.masking import Mask
from torchleak.support.paths import cache_dir

SHAPED = "hf_" + "a1" * 17


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--hf-token X --lr 1", "--hf-token <masked> --lr 1"),
        ("'--password=two words'", "--password=<masked>"),
        ("--apiKey '$x y' --db-pass -z", "--apiKey <masked> --db-pass <masked>"),
        ("WANDB_API_KEY=x PGPASSWORD=y", "WANDB_API_KEY=<masked> PGPASSWORD=<masked>"),
        ("+logger.client_secret=x", "+logger.client_secret=<masked>"),
        ("--openai-key a1b2c3d4e5f6g7", "--openai-key <masked>"),
        ("--db postgres://u:p@w@h/d", "--db postgres://<masked>@h/d"),
        ("pkg@git+https://abc@h/r.git@main", "pkg@git+https://<masked>@h/r.git@main"),
        ("https://h/f?a=1&access_token=x&b=2", "https://h/f?a=1&access_token=<masked>&b=2"),
        ("https://h/f?X-Amz-Signature=a1b2c3d4e5f6", "https://h/f?X-Amz-Signature=<masked>"),
        ("-H 'Authorization: Bearer x'", "-H Authorization: Bearer <masked>"),
        ("""--config '{"api_key": "x y"}'""", """--config {"api_key": "<masked>"}"""),
        ("-c 'train --token x --lr 1'", "-c train --token <masked> --lr 1"),
        (f"--login {SHAPED}", "--login <masked>"),
        ("--data /home/ann/d --out=/Users/bo", "--data <home>/d --out=<home>"),
    ],
    ids=count(),  # pytest exports the id, and a mask reads the environment
)
def test_a_command_line(given, shown):
    mask = Mask()
    masked = list(map(mask.homes, mask.words(shlex.split(given))))
    assert " ".join(masked) == shown and mask.take_note()
    assert mask.words(masked) == masked and not mask.take_note()


def test_ordinary_arguments_stay():
    words = """--max-tokens 5 --tokenizer gpt2 --pad-token [PAD] --eos_token_id 2 --sort-key name
        --token-file t.txt --use-auth-token --author ann --forward-pass 2 max_new_tokens=5
        --passes 3 --keyword x --bypass y use_auth=true ssh://git@h/r http://h:80/a@b /data/d
    """.split()  # noqa: SIM905
    mask = Mask(words)
    assert mask.words(words) == words and mask.text(" ".join(words)) == " ".join(words)
    assert mask.take_note() == ""


def test_a_secret_is_known_where_it_stands_alone(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "mysql://ann:p%40ss1@h/d")
    mask = Mask(["--password", "pass"], 'API_KEY = "from-source"')
    said = mask.text("ann passed 'pass', p@ss1 and from-source.")
    assert said == "ann passed '<masked>', <masked> and <masked>."
    assert mask.take_note() == "Masked: --password, a login in a URL, API_KEY."


SECRETS = ("s3cr3t", "hunter2", "in-the-source", SHAPED, "/home/name", "pypi-pw")
ARGUMENTS = ["--", "--hf-token", "s3cr3t", "--db", "postgres://u:hunter2@h", "--data"]
ARGUMENTS += ["/home/name/d", "--max-tokens", "5"]
TELLS_ALL = f"""\
import sys
API_KEY = "in-the-source"
def step():
    print(*sys.argv[1:], API_KEY, flush=True)
    raise RuntimeError("refused " + " ".join([*sys.argv[2:7:2], API_KEY, "{SHAPED}"]))
"""


def assert_masked(text):
    assert [secret for secret in SECRETS if secret in text] == []
    assert "Masked: " in text and "--hf-token" in text and "a home folder" in text


def test_nothing_stored_or_made_to_be_shared_holds_a_secret(project, capsys):
    Path("job.py").write_text(TELLS_ALL)
    options = ["job.py", "--torch", "2.8.0"]
    assert main(["explain", *options, "--html", "page.html", *ARGUMENTS]) == 125
    assert_masked(Path("page.html").read_text())
    for stored in ("logs/*.log", "records/here/2.8.0.jsonl"):
        assert_masked(next(cache_dir().glob(stored)).read_text())
    capsys.readouterr()

    assert main(["bisect", *options, "--json", *ARGUMENTS]) == 0
    assert_masked(out := capsys.readouterr().out)
    assert "refused <masked>" in json.loads(out)["skipped"]["2.8.0"]

    extra = ["--with", "extra @ https://u:pypi-pw@localhost/extra-1-py3-none-any.whl"]
    for more in ([], extra):
        assert main(["bisect", *options, "--markdown", *more, *ARGUMENTS]) == 0
        assert_masked(out := capsys.readouterr().out)
        assert "--max-tokens 5" in out and 'API_KEY = "<masked>"' in out


RAISES_ITS_SETTINGS = """\
import os, pathlib, settings
def step():
    known = [os.environ["DATABASE_URL"], os.environ["HF_TOKEN"], settings.API_KEYS[0]]
    known += [pathlib.Path(name).read_text().split()[-1] for name in ("conf.yaml", ".env")]
    raise ConnectionError("refused \\x1b[2J\\u202e " + " ".join(known))
"""


@pytest.mark.parametrize(
    "command",
    [
        "check job.py",
        "check job.py --json",
        "explain job.py --json --html page.html",
        "bisect job.py --json",
        "bisect job.py --markdown",
    ],
)
def test_an_error_gives_away_no_variable_and_no_setting(project, capsys, monkeypatch, command):
    monkeypatch.setenv("DATABASE_URL", "postgres://ann:made-up-1@db/runs")
    monkeypatch.setenv("HF_TOKEN", "made-up-2")
    Path("settings.py").write_text('API_KEYS = ["made-up-3"]')
    Path("conf.yaml").write_text("db:\n  password: made-up-4")
    Path(".env").write_text("SECRET = made-up-5")
    Path("job.py").write_text(RAISES_ITS_SETTINGS)
    main([*command.split(), "--torch", "2.8.0"])
    out, err = capsys.readouterr()
    assert "postgres://<masked>@db/runs <masked> <masked> <masked> <masked>" in out
    saved = [*cache_dir().glob("logs/*"), *cache_dir().glob("records/*/*.jsonl")]
    pages = [path.read_text() for path in Path().glob("page.html")]
    assert "made-up" not in "".join([out, err, *pages, *map(Path.read_text, saved)])
    assert not {"\x1b", "\u202e"} & set("".join([out, err, *pages]))


def test_json_keeps_its_words_and_paths(project, capsys, monkeypatch):
    variables = {"USE_TOKEN": "1", "KEY": "leak", "PWD": str(Path.home()), "A_SECRET": "heap"}
    variables |= {"B_SECRET": "registry", "C_SECRET": "2.9.0", "D_SECRET": "verdict"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["check", "registry", "--torch", "2.9.0", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    shown = [found[name] for name in ("verdict", "counter", "scenario", "torch")]
    assert shown == ["leak", "heap", "registry", "2.9.0"]
    monkeypatch.setenv("TORCHLEAK_CACHE", str(Path.home() / "cache"))
    assert main(["envs", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cache"] == str(Path.home() / "cache")


def test_the_site_shows_no_secret_and_no_control_character(project):
    scenario = Path("repro/registry.py")
    source = scenario.read_text().replace("2.9.0 on", "2.9.0 \u202e on, with FAKE0a1b2c3d4e5f")
    scenario.write_text(source + 'API_KEY = "FAKE0a1b2c3d4e5f"  # \x1b[2J\n')
    project.store("2.9.0", leaked=5000, notes=["\x00\x1b[2J"])
    project.call("torchleak", "publish")
    pages = "".join(path.read_text() for path in Path("html").rglob("*.html"))
    assert "API_KEY" in pages and "FAKE0" not in pages
    assert not {"\x00", "\x1b", "\u202e"} & set(pages)
