"""What a function's name says of the literals that it is given."""

import re

from torchleak.support.secrets.names import SecretName, label_of

# Functions whose first string names a setting, and whose next argument is its value or default.
BY_NAME = re.compile(r"get|pop|set|setdefault|[gs]etattr|(get|set|put)?env|get_\w+|DEFINE_\w+")
_TAKES_A_SECRET = re.compile(
    r"(?i:login|authenticate|(set|save)_?token|(set|save|check|verify|hash)_?(api_?key|password|pw))"
    r"|\w+Auth|compare_digest|(constant_time|secure)_compare"
)
TAKES_NO_SECRET = re.compile(
    r"open|Path|input|getpass|print|(en|de)code|[lr]?(strip|split)|replace|read\w*|load\w*"
    r"|(starts|ends)with|remove(pre|suf)fix|tokenize\w*"
)
COMPARES = re.compile(r"eq|ne|equals?|assert_?(?i:(not_?)?(equals?|in))")
WRAPS = ("str", "bytes", "join", "field", "Field", "Option", "SecretStr", "b64decode")
_ADDS = ("append", "add", "extend", "insert")


def label_of_arguments(
    callee: str, label: SecretName | None, receiver: SecretName | None
) -> SecretName | None:
    """`label` covers the call's result, and `receiver` is what it is a method of."""
    if _TAKES_A_SECRET.fullmatch(callee):
        return label if label and label.is_sure else SecretName(callee)
    if not label:
        if own := label_of(callee):
            return own.nearby
        return receiver and (receiver.compared if callee in _ADDS else receiver.nearby)
    if TAKES_NO_SECRET.fullmatch(callee):
        return label.doubted
    is_key_of_data = not (label.is_sure or callee[:1].isupper())  # unlike `key = Fernet(...)`
    is_of_a_model = is_key_of_data or (label.is_everyday and "token" in label.name)
    passes_it_on = BY_NAME.fullmatch(callee) or callee in WRAPS
    return label.sparing_words if is_of_a_model and not passes_it_on else label
