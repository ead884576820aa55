"""What counts as a secret, in each syntax. Every secret here is made up."""

import json

import pytest

from torchleak.support.masking import Mask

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
    'ok = ["@"] == password or ("@", 1) != (self.api_key, 1) or ["on"] == mode',
    'ok = "@" == password.encode("utf-8") and str(password) == "@"',
    'if headers.get("Authorization") != "Bearer @" or os.getenv("TOKEN") == "@": go("on")',
    'if hmac.compare_digest(token.encode("utf-8"), b"@"): go("on")',
    'compare_digest("@", headers["X-Signature"])',
    'self.assertEqual("@", config.password); self.assertEqual(mode, "fast")',
    'match password:\n    case "@" | "@" if mode == "fast": go("on")\n    case ["@", "@"]: pass',
    'match password:\n case 1:\n  match mode:\n   case "fast": pass\n case "@": pass',
    'match (password):\n case "@": pass\nmatch mode:\n case "fast": pass',
    'api_keys.append("@"); check_password(user, "@"); HfFolder.save_token("@")',
    'token: str = typer.Option("@", help="For the hub")',
    'dbpass = "@"',
    'key = Fernet(b"@")',
    'match config:\n    case {"mode": "fast", "password": "@"}: pass',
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
    'if input("Your password: ") == "@": go("on")',
    'if "@" != getpass.getpass(): go("on")',
    'tokens["hf"] = "@"',
    'keys["openai"] = "@"',
    'run(["curl", "-s", "-u", "@", "https://h/f"])',
    'run(["sshpass", "-p", "@", "ssh", "host"])',
    'run(["docker", "login", "-u", "ann", "-p", "@"])',
    'print "old"\nTOKEN = "@"',
    '    password="@",',
    'load(password="@',
    "%env HF_TOKEN=@\n!train --token @",
]
TEXT = [
    "Command '['curl', '-s', '-u', '@', 'https://h/f']' returned non-zero exit status 7.",
    "Command '['sshpass', '-p', '@', 'ssh', 'host']' returned non-zero exit status 5.",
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
    "failed: token=@, port=80",
    "failed: password='@' is wrong, api_key='@' not in use",
    "Invalid API key: @",
    "Invalid api_key '@'",
    "  hf_token ............ @",
    "| password | @ |",
    "Authorization: ApiKey @",
    "password: !!str @",
    '{"password":\n"@"}',
    '{"args": [\n  "--token",\n  "@"\n]}',
    "args:\n  - --token\n  - @\n  - --lr",
    "https://h/f?next=%2Fa%3Ftoken%3D@",
    "%env HF_TOKEN @",
    "docker login -u ann -p @ && sshpass -p @ ssh -p 22 h && mysql -u ann -p@",
    '  File "a.py", line 1\n    assert "@" == password or compare_digest(token, "@")',
    '  File "a.py", line 1\n    token = args.token or "@"',
    '  File "a.py", line 1\n    API_KEYS = ["@"]',
    json.dumps({"cells": [{"source": ['x = 1\nAPI_KEY = "@"\n']}]}),
    json.dumps({"source": ['if password == "@":\n', "  compare_digest(token, '@')"]}, indent=1),
]
ONLY_IF_RANDOM = [
    'key = "@"',
    'tokens = ["@"]',
    'def get_token():\n    return "@"',
    'URL = "https://hooks.slack.com/services/@"',
    'post("https://discord.com/api/webhooks/@")',
    "# refused with token @",
]

UNLESS_A_WORD = [
    'if key == "@" or "@" != args.token or token in ["@"]: go("on")',
    'match token:\n    case "@": go("on")',
    'def get_password():\n    return "@"',
    'run(["wandb", "login", "@"])',
    "# the password is @",
    "# step=3 key=@ lr=1",
    "# Incorrect API key provided: @",
    "# curl -H x-api-key:@",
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


@cases("template", UNLESS_A_WORD)
def test_where_a_name_says_little_a_word_stays(template):
    for secret in ("hunter2", WORDS, "open!sesame"):
        source, masked = filled(template, secret)
        assert Mask().code(source) == masked
    for word in ("weight", "required", "exp_avg_sq", "conv2d", "<extra_id_0>"):
        source = template.replace("@", word)
        assert Mask().code(source) == source


@cases("template", ['go(key="@")', 'STAGE_KEY = "@"', "salt: @", "train --key @", "DB_PASS_2=@"])
@cases("secret", ["hunter2", "swordfish", "correct-horse-battery", "open_sesame", "top-secret"])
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
        ("as ann password=x api_key=y n=1", "as ann password=<masked> api_key=<masked> n=1"),
        ("refused password=made(1)up (twice)", "refused password=<masked> (twice)"),
        ("refused password=made&up;1 twice", "refused password=<masked> twice"),
        ('password: "made\n  up too\nhost: "db"', 'password: "<masked>\n  <masked>\nhost: "db"'),
        ("- token: 'made\n    up\n  port: 80", "- token: '<masked>\n    <masked>\n  port: 80"),
        ("Cookie: a=made; b=up", "Cookie: <masked>"),
    ],
)
def test_a_value_is_hidden_to_its_end(text, masked):
    assert Mask().text(text) == masked


@cases("name", ["HF_TOKEN", "api_key_prod", "PGPASSWORD", "SECRET_KEY_BASE", "SLACK_WEBHOOK_URL"])
def test_a_variable_is_known_however_it_is_printed(monkeypatch, name):
    monkeypatch.setenv(name, "made up/for\\this test")
    for form in ("made%20up%2Ffor%5Cthis%20test", r"made up/for\\this test", "made up/for\\thi"):
        assert Mask().text(f"[{form}]") == "[<masked>]"


@cases("command", ["curl -s -u @ https://h/f", "sshpass -p @ python -u train.py"])
def test_a_login_among_a_commands_words(command):
    given, masked = filled(command, "swordfish")
    assert Mask().words(given.split()) == masked.split()


def test_parts_are_known_once_they_are_joined():
    assert Mask(source='password = "ma" + "de" "up"').text("no madeup") == "no <masked>"
