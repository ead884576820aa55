import weakref

from torchleak.probe.census import _in_a_fork
from torchleak.trace.model import Weighed


def test_an_answer_is_gone_before_the_logs_are_weighed():
    alive = weakref.WeakValueDictionary()

    def weigh_all():
        yield {"first": alive.setdefault("first", Weighed("limited", {"heap": 1}))}
        yield {"log": Weighed("log", {"heap": len(alive)})}

    first, second = _in_a_fork(weigh_all)
    assert (first["first"].amounts, second["log"].amounts) == ({"heap": 1}, {"heap": 0})
