"""What counts as a secret, in each syntax. Every secret here is made up."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchleak.support.masking import Mask
from torchleak.targets.catalogue import catalogue

WORDS, RANDOM = "made-up", "FAKE0a1b2c3d4e5f"

PYTHON = [
    'TOKEN = "@"',
    'HF_TOKEN_WRITE = api_key_prod = "@"',
    "password: str = '@'",
    "self.db_password: Optional[str] = r'@'",
    'API_KEYS = ["@", "@"]',
    'API_KEYS = {"first": "@", "second": ("@",)}',
    'secrets = dict(first="@")',
    'DB_PASSWORD = (  # the old one\n    "@"\n    "@"\n)',
    'password = "@" + \\\n    "@"',
    'SECRET = """\n@\n"""',
    'secret = b64decode(b"@").decode("utf-8")',
    'user, password = name, "@"',
    '(user, password) = (name, "@")',
    'token = args.token or "@"',
    'token = "@" if stage == "test" else "@"',
    'if (token := "@"): go("on")',
    'if ready: password = "@"; mode = "fast"',
    'if password == "@": go("on")',
    'if "@" == password and mode == "fast": go("on")',
    'ok = "@" != self.db.password or "fast" == mode',
    'assert "@" == config["password"] != "@", "refused"',
    'if "@" not in passwords and "api_key" in secrets: go("on")',
    'if password not in ("@", "@") or mode in ("fast",): go("on")',
    'for password in ["@", "@"]: go("on")',
    'for password in "@", "@":\n    go("on")',
    'for number, (password, _) in enumerate([("@", 1)]): go("on")',
    'go([f("on") for password, n in [("@", 1)] if mode == "fast"], "on")',
    'go({api_key: "on" for api_key in ("@", "@")})',
    'def connect(host="db", password="@", mode="fast"): pass',
    'def connect(token: str = "@", *, name: str = "ann"): pass',
    'connect = lambda password="@": go("on")',
    'hub.connect(token="@", user="ann")',
    'wandb.login(key="@")',
    'login("@")',
    'get(url, auth=("@", "@"), method="GET")',
    'session.auth = HTTPBasicAuth(user, "@")',
    'os.environ["HF_TOKEN"] = "@"',
    'config["db"]["password"] = "@"',
    'os.getenv("HF_TOKEN", "@")',
    'token = os.environ.get("NAME", "@")',
    'os.environ.setdefault(\n    "WANDB_API_KEY",\n    "@",\n)',
    'connect(os.getenv("HF_TOKEN") or "@", "db")',
    'TOKEN_PROD_EU = "@"',
    'os.system("wandb login @")',
    'config.get("password", "@")',
    'parser.add_argument("--api-key", "-k", type=str, help="the key (any)", default="@")',
    'flags.DEFINE_string("api_key", "@", "Which one")',
    'token: str = field(default="@", metadata={"help": "For the hub"})',
    'run(["train", "--token", "@", "--lr", "1e-3"])',
    'headers = {"Authorization": "Bearer @", "Accept": "text/plain"}',
    'headers = [("X-Api-Key", "@")]',
    'headers["Authorization"] = "Bearer " + "@"',
    'env = [{"name": "HF_TOKEN", "value": "@"}]',
    'url = "https://h/f?token=@&page=2"',
    'settings = "user: ann\\npassword: @\\nport: 80"',
    'settings = "{\\"api_key\\": \\"@\\"}"',
    'settings = """\ndb:\n  password: @\n  port: 80\n"""',
    "# run with --password @",
    '# TOKEN = "@"',
    'print "old"\nTOKEN = "@"',
    '    password="@",',
    'load(password="@',
    "%env HF_TOKEN=@\n!train --token @",
]
TEXT = [
    "password: @\nport: 80",
    "password: @\r\nport: 80\r\n",
    "db:\n  - password: '@'  # old\n    port: 80",
    "password: |\n  @\n  @\nport: 80",
    "password: |\n  @\n\n  @\nport: 80",
    'db:\n  password: "@\n    @\n\n    @"  # old\n  host: "db"',
    "password: '@\r\n  @'\r\nhost: 'db'",
    '{"password": "@\n  @", "host": "db"}',
    'PASSWORD="@\n@"\nHOST="db"',
    "- password: @\n    @\n  port: 80",
    "api_keys:\n- @\n- @\nport: 80",
    "api_keys: [@, @]\nport: 80",
    "secrets:\n  first: @\nport: 80",
    "- name: HF_TOKEN\n  value: @",
    '[db]\npassword = "@"\napi_keys = [\n  "@",\n]\nport = 80',
    "[db]\npassword = @\nport = 80",
    '{"user":"ann","password":"@","api_keys":["@"]}',
    "Config(user='ann', password='@', auth=('@', '@'))",
    "export HF_TOKEN=@; train",
    'export HF_TOKEN="@"',
    "TOKEN=${HF_TOKEN:-@}",
    "password:@",
    "api_key: &shared @",
    "[secrets]\ndb = @\n[server]\nport = 8080",
    "machine h login ann password @",
    "train --token \\\n  @ --lr 1",
    "ENV HF_TOKEN @",
    "Server=db;Pwd=@;Port=80",
    "<password>@</password>",
    "curl -s -u @ https://h",
    "curl -H 'X-Api-Key: @' https://h",
    "Authorization: Basic @",
    "failed: password=@, port=80",
    '  File "a.py", line 1\n    API_KEYS = ["@"]',
    json.dumps({"cells": [{"source": ['x = 1\nAPI_KEY = "@"\n']}]}),
]
ONLY_IF_RANDOM = [
    'key = "@"',
    'tokens = ["@"]',
    'def get_token():\n    return "@"',
    'URL = "https://hooks.slack.com/services/@"',
    'post("https://discord.com/api/webhooks/@")',
    "# refused with token @",
]


def cases(names, values):
    """Numbered, since pytest exports a test's id, and a mask reads the environment."""
    return pytest.mark.parametrize(names, values, ids=range(len(values)))


def filled(template, secret):
    """Also what should be left of it."""
    return template.replace("@", secret), template.replace("@", "<masked>")


@cases("template", PYTHON)
def test_a_literal_in_python(template):
    source, masked = filled(template, WORDS)
    assert Mask().code(source) == masked == Mask().code(masked)
    assert Mask(source=source).text(f"refused {WORDS}.") == "refused <masked>."


@cases("template", TEXT)
@cases("secret", [WORDS, RANDOM])
def test_a_value_in_other_text(template, secret):
    text, masked = filled(template, secret)
    assert Mask().text(text) == masked == Mask().text(masked)


@cases("template", ONLY_IF_RANDOM)
def test_under_a_doubtful_name_the_value_decides(template):
    source, masked = filled(template, RANDOM)
    assert Mask().code(source) == masked
    assert Mask().code(template.replace("@", "loss")) == template.replace("@", "loss")


@cases("template", ['go(key="@")', 'MY_KEY = "@"', "salt: @", "train --key @", "DB_PASS_2=@"])
@cases("secret", ["hunter2", "swordfish", "correct-horse-battery", "open_sesame"])
def test_under_an_ambiguous_name_a_word_is_a_secret(template, secret):
    text, masked = filled(template, secret)
    assert Mask().text(text) == masked
    if '"' in template:
        assert Mask().code(text) == masked


@cases(
    ("text", "masked"),
    [
        ("password: made up words\nport: 80", "password: <masked>\nport: 80"),
        ("PASSWORD=made&up;(1)", "PASSWORD=<masked>"),
        ("password = made(up)", "password = <masked>"),
        ('MY_KEY = "made-up-1"', 'MY_KEY = "<masked>"'),
        ("password = 424242", "password = <masked>"),
        ("redis://:made/up@h:80/0", "redis://<masked>@h:80/0"),
        ("Cookie: a=made; b=up", "Cookie: <masked>"),
    ],
)
def test_a_value_is_hidden_to_its_end(text, masked):
    assert Mask().text(text) == masked


ORDINARY = """\
token = next(tokens)
token = vocabulary["the"]
connect(token=args.token, password=os.environ["PASSWORD"], use_auth_token=True)
token = os.environ.get("HF_TOKEN")
password = getpass("Password: ")
api_key = open("key.txt").read().strip()
best = max(runs, key=lambda run: run["loss"], sort_key="loss")
log(key="val_loss_epoch_10", state_key="layer1.0.conv2d.weight")
build(tokenizer="gpt2", max_tokens=100000, num_passes=20000, token_mixer="attention")
tokenizer.pad_token, tokenizer.eos_token = "<pad>", "end"
tokens = ["hello", "world"]
token = 50256
log(key="accuracy", group_key="attention_mask", sort_key="length", pad_token="padding")
for key in ("exp_avg", "momentum"):
    if "running" in key or key == "variance" or "person" == token: go("onward")
LABEL_KEY, METRIC_KEY = "label", "top5_accuracy"
token = parser.push("paragraph")
hooks = ["SpectralNormLoadStateDictPreHook"]
for token in ("a cat", "a dog"):
    if token == "word": print("token: ", token, "next")
print(f"token={token}", ["token", "label"], {"Authorization": f"Bearer {token}"})
parser.add_argument("--token", help="from the hub", default=None)
TOKEN_FILE, mode = "token.txt", "fast"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
"""


def test_ordinary_source_stays():
    mask = Mask(source=ORDINARY)
    assert mask.code(ORDINARY) == ORDINARY and not mask.take_note()


def test_the_catalogue_is_shown_as_it_is():
    assert [t.name for t in catalogue() if Mask(source=t.source).code(t.source) != t.source] == []


@cases(
    "text",
    [
        "loss per token: 2.31, forward pass: 0.3s, tokens: 4096, key: loss",
        "SyntaxError: invalid token: expected a name",
        "    out = model(token=token, key=self.key)",
        "    token = next(tokens)",
        "    runs.sort(key=lambda run: run.loss)\n    key = projected\n    key: Optional,",
        "Args:\n    token: The one to look up",
        "Args:\n    key: Whatever is looked up",
        "two pass token replacement",
        "Args:\n    token:\n        The one to look up",
        "KeyError: 'token'",
        "PWD=/data/runs USE_TOKEN=1 TOKEN=$HF_TOKEN",
        "self.token: 12 KiB a step; pass --fresh to measure again",
    ],
)
def test_ordinary_text_stays(text):
    assert Mask().text(text) == text


@cases("name", ["HF_TOKEN", "api_key_prod", "PGPASSWORD", "SECRET_KEY_BASE", "SLACK_WEBHOOK_URL"])
def test_a_variable_is_known_however_it_is_printed(monkeypatch, name):
    monkeypatch.setenv(name, "made up/for\\this test")
    for form in ("made%20up%2Ffor%5Cthis%20test", r"made up/for\\this test", "made up/for\\thi"):
        assert Mask().text(f"[{form}]") == "[<masked>]"


def test_parts_are_known_once_they_are_joined():
    assert Mask(source='password = "ma" + "de" "up"').text("no madeup") == "no <masked>"


@given(st.lists(st.sampled_from([*"\"'\\\n #=:,()[]{}-|@/\x00\udc80", "token", "key", "a1", "if"])))
def test_any_text_can_be_masked_and_a_known_secret_never_survives(parts):
    text = f"{''.join(parts)} {RANDOM}"
    mask = Mask(["--token", RANDOM, text], text)
    for masked in (mask.text(text), mask.code(text), *mask.words([text])):
        assert RANDOM not in masked


LARGE = """
from torchleak.support.masking import Mask
units = ["token", "token=", "key=", "key=[", 'token="', " ", "a://b:", "eyJ", "key:\\n "]
units += ['"a"==', "key: '\\n", "for pw in ["]
for unit in units:
    text = "token = " + unit * (300_000 // len(unit))
    Mask(source=text).text(text)
secrets = [f"made-up-{number:x}" for number in range(30_000)]
mask = Mask(source=f"API_KEYS = {secrets}")
print(mask.text(" ".join(secrets)).count("<masked>"))
"""


@pytest.mark.long
def test_long_lines_and_many_secrets_do_not_hang_it():
    """Seconds in all, where any quadratic search would take hours."""
    assert subprocess.check_output([sys.executable, "-c", LARGE], timeout=600).split() == [b"30000"]
