"""The layout changes nothing: initial weights, every gradient, the norm and the logged losses."""

import fnmatch
import re
from argparse import ArgumentParser
from pathlib import Path

import pytest
from megatron.training.arguments import add_megatron_arguments

from mindspeed_adapter.features import all_flags
from mindspeed_adapter.patches import releases
from tests.layouts.compare import assert_same
from tests.layouts.table import BASE, QUICK, SLOW

MENDED = ("sinks", "biased experts")  # Older releases have more to mend in these.
ROWS = [
    *(pytest.param(x, marks=[pytest.mark.releases] * (x in MENDED)) for x in QUICK),
    *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW),
]


@pytest.mark.parametrize("name", ROWS)
def test_one_rank_against_a_layout(data_flags, name):
    flags, layouts = (QUICK | SLOW)[name]
    assert_same([*BASE.split(), *data_flags, *flags.split()], layouts)


def test_each_of_megatrons_flags_is_in_the_table_or_classified():
    ours = {x.name for x in all_flags() if x.parsing or x.status in ("refused", "no-effect")}
    patterns = re.findall(r"--[\w*?-]+", f"{BASE} {QUICK} {SLOW}")
    patterns += re.sub("#.*", "", Path(__file__).with_name("other_flags.txt").read_text()).split()
    patterns += [
        x for each in releases.SUPPORTED for x in releases.module_of(each).LEFT_TO_MEGATRON.split()
    ]
    spellings = [x.option_strings for x in add_megatron_arguments(ArgumentParser())._actions]
    known = re.compile("|".join(map(fnmatch.translate, [*patterns, *ours])))
    assert " ".join(x[0] for x in spellings if not any(map(known.match, x))) == ""
    assert not known.match("--moe-new-loss-coeff")
