import pickle
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from torchleak.cli.main import main
from torchleak.measuring.request import Request
from torchleak.peak.advice import advise
from torchleak.peak.measure import capacity_on
from torchleak.peak.model import Capacity, Peak, categories
from torchleak.protocol.findings import Frame
from torchleak.protocol.peak import (
    ZERO_BUCKETS,
    BlockGroup,
    FailedRequest,
    MemoryPractices,
    Moment,
    Profile,
    TimelinePoint,
)
from torchleak.report.peak import headline, peak_lines
from torchleak.report.peak_html import render_page
from torchleak.report.peak_json import snapshot_file
from torchleak.support.masking import Mask
from torchleak.support.units import GIB, MIB
from torchleak.targets.target import Target
from torchleak.trace.steps import Identity

MARKUP = '"><script src="x">\x1b[2J'
SITE = Frame("f", "/home/ann/train.py", 1, "user")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--largest 1..8 --capacity 1GiB", "-- --batch {n}"),
        ("--largest 1..8 -- {n}", "add --capacity"),
        ("-- --batch {n}", "--largest LO..HI"),
        ("--gpu hopper", "add --device nullcuda"),
        ("--snapshot", "add --device nullcuda"),
        ("--device nullcuda --snapshot train.py", "as .pickle"),
        ("--html train.py", "as .html"),
        ("--context 1GiB", "add --device nullcuda"),
        ("--device nullcuda --context 16GiB", "leaves nothing"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(words, complaint, capsys):
    assert main(["peak", "jit_freeze", "--torch", "2.8.0", *words.split()]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("text", ["8", "9..1", "1..", "-1..4", "a..b"])
def test_a_bad_range_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        main(["peak", "jit_freeze", f"--largest={text}"])
    assert "like 1..64" in capsys.readouterr().err


def test_the_context_follows_the_capacity_unless_it_is_given():
    assert capacity_on("nullcuda", None, None) == Capacity(16 * GIB, 512 * MIB, 256 * MIB)
    assert capacity_on("nullcuda", 80 * GIB, None).context == 512 * MIB
    assert capacity_on("cuda", 8 * GIB, None).context == 256 * MIB
    assert capacity_on("nullcuda", 8 * GIB, 0).usable == 8 * GIB
    assert capacity_on("cpu", GIB, None) == Capacity(GIB, 0)


def holding(category, mib, phase="forward", **more):
    return BlockGroup(category, mib * MIB, 1, SITE, phase, MARKUP, (mib, 2), "float32", **more)


def peak_of(*holdings, phase="forward", practices=MemoryPractices(), refused=None, source=""):  # noqa: B008
    moment = Moment(sum(each.bytes for each in holdings) + 512, 2, phase, SITE, holdings)
    levels = tuple(categories(moment).values())
    profile = Profile(
        process=Identity(),
        peak=moment,
        reserved=moment.allocated,
        steps=3,
        is_rising=False,
        refusal=refused and FailedRequest(refused[0], 0, moment.allocated + refused[1], moment),
        phases={},
        timeline=(TimelinePoint("forward", (0,) * 6), TimelinePoint("backward", levels)),
        highest=levels,
        device_size=None,
        pinned=(),
        practices=practices,
        doubts=(),
        other_devices=0,
        snapshot=None,
    )
    target = Target(MARKUP, Path(SITE.file), "script", source, "")
    return Peak(Request(target, "nullcuda"), Capacity(), "2.8.0", profile, (profile,))


def advice_on(*holdings, **options):
    return {each.kind: round(each.bytes / MIB) for each in advise(peak_of(*holdings, **options))}


def test_advice_is_given_only_where_it_would_help():
    weights, kept = holding("parameters", 100), holding("activations", 900, is_per_batch=True)
    assert advice_on(weights) == {}
    assert advice_on(weights, kept) == {"checkpointing": 900, "smaller_batch": 450, "autocast": 400}
    done_already = MemoryPractices(autocast=True, checkpoints=True)
    assert advice_on(weights, kept, practices=done_already) == {"smaller_batch": 450}
    assert advice_on(weights, holding("activations", 900, is_unused_graph=True)) == {"no_grad": 900}


def test_foreach_is_blamed_only_for_a_peak_in_the_optimizer():
    holdings = holding("parameters", 50), holding("temporaries", 500, "optimizer")
    assert advice_on(*holdings, phase="optimizer", practices=MemoryPractices(foreach=True)) == {
        "foreach": 400
    }
    assert advice_on(*holdings, phase="optimizer") == {}


def test_the_allocator_is_blamed_only_if_the_request_would_fit_in_what_is_stranded():
    weights = holding("parameters", 100)
    assert advice_on(weights, refused=(40 * MIB, 50 * MIB)) == {"expandable_segments": 50}
    assert advice_on(weights, refused=(60 * MIB, 50 * MIB)) == {}


def test_the_page_is_offline_masked_and_keeps_text_as_text():
    peak = peak_of(holding("activations", 9), source="load(token='hunter2hunter2')")
    page, tags = render_page(peak, None, Mask(source=peak.request.target.source)), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(page)
    assert tags.count("polygon") == 6
    assert not {"script", "link", "img", "src", "href"} & set(tags)
    assert "load(token=" in page
    assert "hunter2" not in page
    assert "\x1b" not in "".join(line.plain for line in peak_lines(peak))


def test_an_allocator_with_no_history_gives_totals_and_says_so():
    peak = peak_of(phase=None)
    assert categories(peak.profile.peak)["other"] == 512
    assert "only totals" in "".join(line.plain for line in peak_lines(peak))


def test_the_snapshot_names_no_home_folder():
    frames = [{"filename": SITE.file, "line": 1, "name": "f"}]
    snapshot = {"segments": [{"blocks": [{"frames": frames}]}], "device_traces": [[{}]]}
    (segment,) = pickle.loads(snapshot_file(snapshot, Mask()))["segments"]
    assert segment["blocks"][0]["frames"][0]["filename"] == "<home>/train.py"


def test_a_batch_of_one_is_not_halved():
    kept = holding("activations", 900, is_per_batch=True)
    found = advice_on(kept, practices=MemoryPractices(autocast=True, checkpoints=True, batch=1))
    assert found == {"smaller_input": 450}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", "PYTORCH_CUDA_ALLOC_CONF="),
        (
            "PYTORCH_ALLOC_CONF=max_split_size_mb:64",
            "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64,",
        ),
        ("PYTORCH_ALLOC_CONF=expandable_segments:False, a:1", "PYTORCH_CUDA_ALLOC_CONF=a:1,"),
    ],
)
def test_advice_keeps_the_allocators_other_settings(settings, expected):
    practices = MemoryPractices(allocator_settings=settings)
    peak = peak_of(holding("parameters", 100), practices=practices, refused=(MIB, 50 * MIB))
    assert f"Set {expected}expandable_segments:True:" in advise(peak)[0].text


def test_sharding_is_advised_for_copies_and_more_gpus_for_shards():
    def advice(shards, ranks):
        peak = peak_of(holding("parameters", 800), practices=MemoryPractices(shards=shards))
        profile = replace(peak.profile, process=Identity(0 if ranks > 1 else None))
        peak = replace(peak, profile=profile, gpus=ranks, fits=False, room=Capacity(300 * MIB))
        (only,) = advise(peak)
        return only.kind, only.bytes // MIB, re.search(r"\d+ GPUs", only.text)[0]

    assert advice(False, 8) == ("shard", 700, "8 GPUs")
    assert advice(True, 8) == ("more_gpus", 600, "32 GPUs")
    assert advice(False, 1) == ("more_gpus", 600, "4 GPUs")


@pytest.mark.parametrize(("stage", "saved"), [(0, 2100), (1, 1400), (2, 700), (3, None)])
def test_under_deepspeed_the_advice_is_zeros_own(stage, saved):
    state = [holding(name, 800) for name in ("parameters", "gradients", "optimizer")]
    bucket = replace(holding("gradients", 954), name=ZERO_BUCKETS)
    peak = peak_of(*state, bucket, practices=MemoryPractices(zero_stage=stage))
    peak = replace(peak, profile=replace(peak.profile, process=Identity(0)), gpus=8)
    sizes = {each.kind: each.bytes // MIB for each in advise(peak)}
    assert (sizes.get("shard"), sizes["zero_buckets"]) == (saved, 954)
    assert not any("FSDP" in each.text for each in advise(peak))


def test_where_it_does_not_fit_the_page_has_the_need_the_capacity_and_the_request():
    room = Capacity(1000 * MIB)
    failed = replace(peak_of(holding("parameters", 900), refused=(200 * MIB, 0)), room=room)
    failed = replace(failed, fits=False)
    assert (
        headline(failed)
        == "needs at least 1,100 MiB: does not fit in 1,000 MiB, by at least 100 MiB"
    )
    assert failed.needed is None
    failed = replace(failed, with_room=peak_of(holding("parameters", 1500)))
    assert headline(failed) == "needs 1,500 MiB: does not fit in 1,000 MiB, by 500 MiB"
    page = render_page(failed, None, Mask())
    assert "failed request, 200 MiB" in page
    assert "capacity, 1,000 MiB" in page
