"""What only resembles a secret stays readable."""

from itertools import count

import pytest

from torchleak.support.masking import Mask
from torchleak.targets.catalogue import catalogue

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
match key:
    case "weight" | "bias": go("onward")
self.assertEqual(token, "hello")
if "api-key" in secrets: go("onward")
if settings[key] == "gpt2-large": settings[key] = "gpt2-medium"
if len(password) == 1024 or connect(host, password) == "connected": go("onward")
key = torch.einsum("bhd,bhe->bde", query, key).to("cuda:0")
runs.sort(key=itemgetter("duration"))
LABEL_KEY, METRIC_KEY = "label", "top5_accuracy"
token = parser.push("paragraph")
hooks = ["SpectralNormLoadStateDictPreHook"]
for token in ("a cat", "a dog"):
    if token == "word": print("token: ", token, "next")
print(f"token={token}", ["token", "label"], {"Authorization": f"Bearer {token}"})
parser.add_argument("--token", help="from the hub", default=None)
if input("Which split? ") == "holdout": tokens["first"] = "opening"
run(["python", "-u", "train.py"]), run(["mkdir", "-p", "outputs"])
TOKEN_FILE, mode = "token.txt", "fast"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
"""


def test_ordinary_source_stays():
    mask = Mask(source=ORDINARY)
    assert mask.code(ORDINARY) == ORDINARY and not mask.take_note()


def test_the_catalogue_is_shown_as_it_is():
    assert [t.name for t in catalogue() if Mask(source=t.source).code(t.source) != t.source] == []


@pytest.mark.parametrize(
    "text",
    [
        "loss per token: 2.31, forward pass: 0.3s, tokens: 4096, key: loss",
        "SyntaxError: invalid token: expected a name",
        "    out = model(token=token, key=self.key)",
        "    connect(password=password, token=hf_token)",
        "    token = next(tokens)",
        "key = jax.random.PRNGKey(123456)",
        'Missing key(s) in state_dict: "fc1.weight", "fc1.bias".',
        "step=3 key=weight token=<eos> max_new_tokens=128",
        "Invalid API key: please set one, or pass `use_auth_token=True`.",
        "    runs.sort(key=lambda run: run.loss)\n    key = projected\n    key: Optional,",
        "Args:\n    token: The one to look up",
        "Args:\n    key: Whatever is looked up",
        "two pass token replacement",
        "Args:\n    token:\n        The one to look up",
        "KeyError: 'token'",
        "Please set HF_TOKEN before you start",
        "PWD=/data/runs USE_TOKEN=1 TOKEN=$HF_TOKEN",
        "self.token: 12 KiB a step; pass --fresh to measure again",
    ],
    ids=count(),  # pytest exports the id, and a mask reads the environment
)
def test_ordinary_text_stays(text):
    assert Mask().text(text) == text
