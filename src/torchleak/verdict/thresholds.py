"""Every threshold of the judge, with its reason.

Each counter's own are in `trace.counters`, and the shape of a curve is tested in `trend`.
"""

from torchleak.support.units import GIB, KIB, MIB
from torchleak.trace.counters import Scale

# --- Steps ---
WARM_UP_STEPS = 2
"""The first step imports and compiles; the second creates optimizer state and replaces outputs."""
MIN_STEPS = 5
"""Warm-up, and the three increments that can tell a line from a jump."""
SHORT_LOOP = 16
"""A loop with fewer steps than this tries a few cases, or shows results."""
PEER_SHARE = 0.5
"""A stage with less than this share of another's steps, or of its time, is brief beside it."""
SLIGHT_SHARE = 0.1
"""A brief loop with less of another's steps is too slight for that one to be its set-up."""
LIKE_STEPS = 0.9
"""Two loops whose lengths are this near are two experiments, and neither prepares the other."""
RATE_MATCH, RATE_MATCH_IN_BRIEF_PASSES = 0.15, 0.03
"""Growth belongs to a kind of step if its rate within passes is this near to its whole rate. A few
calls in each request build up what they need, which can pass for a share of the growth."""

# --- Sizes ---
NOTICEABLE = 32 * KIB
"""Less than this between two passes may be the interpreter's, or a framework's, bookkeeping."""
SIZEABLE = 256 * KIB
"""One gain of this size is worth a doubt."""
NOTABLE = 64 * MIB
"""Worth a remark though it is no fault; and growth enough to be blamed for a crash."""
ENOUGH_TO_RUN_OUT = 1 * MIB
"""Less growth than this in all is not why an allocation failed."""
SHARE_OF_WHAT_RAN_OUT = 0.25
"""A pass that had piled up less of the memory in use is not why it ran out."""
PILE_BYTES = 1 * GIB
"""Steady growth is followed no further than this."""

# --- Passes and jumps ---
LIKE_GAINS = 0.7
"""Gains are alike when the least is this share of the greatest."""
FALL_OVER_RISE, RISING_SHARE = 1.5, 0.75
"""A tooth ends in a fall well over one step's rise, and memory rises at most of its readings."""
REGULAR_WITHIN, REGULAR_SHARE = 0.05, 0.75
"""Short teeth are known by their rhythm: most gaps between the falls are this near to the usual."""
LONGEST_TOOTH = 1.5
"""A climb that outlasts earlier teeth by this factor is not going to be let go."""
LEAST_FALL_SHARE = 0.1
"""A smaller share of a climb, if it is let go, is only noise on the curve."""
FIRST_PASS_SHARE = 0.2
"""The first pass keeps its warm-up. More than this share of its climb is a doubt."""
OVERDUE = 1.2
"""Jumps have stopped once the pause since the last is this many times the gap before it."""
ALL_IN_ONE = 0.9
"""A rise of which one jump is this share is that jump."""
JUMP_OVER_NOISE = 3
"""Inputs of changing size move a counter up and down. A jump stands this far out of that."""

# --- Harmless growth ---
LOG_BYTES = 4 * KIB
"""A step may log this much in numbers and short strings: 1 GiB after a quarter million steps."""
RECORD_BYTES, RECORD_ERROR = 256, 0.2
"""Frameworks keep a small record of each epoch or task, whose weight can only be estimated."""
BORROWED_RATE_ERROR = 0.1
"""The error of a rate that was weighed in one kind of step, when it is applied to another."""
SPARE_CAPACITY = 1 / 8
"""A list grows by this share at a time, so subtracting an even rate can leave as much behind."""
COARSE_ERROR = 0.5
"""Kept blocks pin more pages than they fill."""
PLATEAU_OVER_CAP = 2
"""The cap only ends a trial, so a container that needs somewhat more may still fit in real use."""
HEAP_PER_SEGMENT = KIB
"""The host's records, in the allocator and the driver, of one segment of device memory."""
LARGEST_POOLED_OBJECT = 512
"""Python's own pools hold objects up to this size, which can be counted but not weighed."""
TRICKLE_BYTES, TRICKLE_STEPS = 512, 50
"""Frameworks warm up in uneven trickles for hundreds of steps. That is no cause for doubt."""
FIRST_CENSUS, CENSUS_FACTOR, STALE_CENSUS = 8, 4, 0.75
"""A census can take seconds, so they come ever more rarely, and once at the end."""
GAIN_FOR_A_CENSUS = 2 * KIB
"""A quarter of what can be called a leak, so that two censuses have been taken by then."""

# --- Other faults ---
CYCLE_BYTES = 32_000
"""A few KB of cyclic garbage a step is ordinary Python."""
STRANDED_BYTES = 128 * MIB
"""A caching allocator always holds a few part-used 20 MiB segments."""
STRANDED_READINGS, STRANDED_READINGS_WITH_CACHE = 3, 12
"""Where the cache is kept, a step's own tensors often land in a large segment for a while."""
RISES_OF_A_GROWING_CACHE = 5
"""Reserved memory that sets fewer records than this has only met a few larger inputs."""
STILL_FULL = 0.9
"""A device that stays within this share of its highest use has not recovered from running out."""
RESIDENT = Scale(floor=4 * KIB, evidence=8 * MIB)
"""Growth in `top` that a user would ask about."""

# --- Holes in the heap ---
WEIGHED_STEP = 4
"""Free pages are given back before this step, so what it faults in is the size of its work."""
HOLES_OVER_LIVE = 10
"""It is holes when resident memory grows this many times as fast as live memory."""
LEAST_TEMPORARIES = 64 * KIB
"""Holes that smaller temporaries leave are soon reused."""
HOLES = Scale(floor=16 * KIB, evidence=32 * MIB)
HOLES_WITHOUT_CAUSE = Scale(floor=16 * KIB, evidence=128 * MIB)
"""With nothing kept, a heap still grows for long to fit inputs of changing size, and then stops."""
BURST = 2 * MIB
"""Thirty holes of the smallest temporaries: enough to try another start."""
REMEDY_SHARE = 0.2
"""A remedy has worked if it leaves less than this share of the growth."""

# --- Copy-on-write, in bytes for each forked worker ---
COPY_STEPS, COPY_SHORT_RUN = 20, 100
COPIED_LATE, COPIED_LATE_IN_SHORT_RUN = 2 * MIB, 8 * MIB
"""Every worker copies some of the interpreter and of torch, most of it in the first steps."""
COPY_RATE_TO_PROJECT, COPIED_TO_PROJECT = 40 * KIB, 12 * MIB
"""A healthy loader copies about 17 KiB a step for thousands of steps. So slow copying counts only
once it has reached NOTABLE, and fast copying as soon as it is seen to be heading there."""

# --- When to stop ---
SHORTEST_SILENCE, LONGEST_SILENCE, EARLY_STEPS = 250, 500, 25
"""250 steps hold five rounds of a leak on one step in 50. Later growth needs twice that silence."""
LEAST_SECONDS = 0.2
"""Cheap steps go on for this long, in case of rarer events."""
EARLY_READINGS, STALL_SECONDS, STALL_OVER_USUAL = 20, 1.0, 10
"""A program may compile for several steps. The budget starts after the last such stall."""
PASSES_TO_CONFIRM, PASSES_TO_CLEAR = 4, 8
"""Two ends of passes show whether growth is let go, and more whether anything else stays."""
BUDGETS_FOR_AN_EPOCH, BUDGETS_IN_DOUBT = 2, 3
"""A jump at the end of one budget is overdue to recur in the third."""

# --- Under `watch`, which may collect no garbage and weigh no logs ---
WARNING_BYTES = 4 * MIB
"""Bookkeeping, such as the record of the last 2,000 collectives, fills up below this."""
USUAL_HEAP, USUAL_LOG_BYTES, BYTES_PER_LOGGED_OBJECT = 64 * KIB, 4000, 128
"""Warm-up, a step's log, and one number or short string with its place in a list or a dict."""
BYTES_PER_UNCOLLECTED_OBJECT, MOST_UNCOLLECTED = 256, 32 * MIB
"""The collector goes by the number of objects, and lets its oldest generation grow by a quarter."""
USUAL_PAGES, USUAL_HANDLES = 12 * MIB, 8
"""Pages creep up until malloc's free lists hold every size that a step asks for."""
FALL_MARGIN = 1.25
"""A peak lies between two readings, so a fall was somewhat deeper than it was seen to be."""
SHORTEST_STRETCH, BUDGETS_IN_FIRST_PASS = 1 / 8, 1.5
"""In budgets: the shortest stretch that is judged, and the wait for a first epoch to end."""
URGENT_BUDGETS, URGENT_STRETCHES = 2, 10
"""No more waiting when memory will be full within so many budgets, and times what was seen."""
LASTING_SHARE, LASTING_PARTS, SHARE_IN_EACH_PART, LONG_STRETCH = 0.75, 6, 0.3, 3
"""Growth has lasted if it kept most of its rate, and some of it in each part of the time. A stretch
of several budgets may pause, as between the stairs of epochs."""

# --- From outside, by the clock ---
SHORTEST_LIFE = 1.5
"""In seconds. A process that ends sooner has shown little but its start."""
SECONDS_TO_IMPORT_TORCH = 10
"""A command with Python in it is left to its probes for this long."""
SLOWEST_BYTES, SLOWEST_COUNT = 4 * KIB, 1 / 600
"""The least growth in a second: a third of a GiB a day, or a process in ten minutes."""
URGENT_STRETCHES_BY_THE_CLOCK = 1
"""No first step marks the end of set-up, so a climb is urgent only once it took half the room."""
LOADING_SHARE = 0.1
"""While libraries start, their mapped pages come in by more than this share of the growth."""
SHORTEST_LAST_STRETCH = 0.25
"""In seconds. A native loop can fill a device in a moment, after a start that took far longer."""
EXIT_SHARE, SHORTEST_EXIT, LONGEST_EXIT = 0.2, 0.5, 5.0
"""Freeing its memory, or reporting that it ran out, takes a process at most this share of its
life, within so many seconds."""
