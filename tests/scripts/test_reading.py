"""A script's flags are those that bash would pass, and nothing in it runs."""

import subprocess

import pytest

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.scripts.flags import fewest_ranks, read_launch, shrink
from mindspeed_adapter.scripts.shell import commands

SCRIPT = r"""#!/bin/bash
export TP=2 # A comment, with a quote: '
PP=4; NAME="two words"  EMPTY=
GBS=$(( $TP * (PP + 1) - 7 / 2 ))
ARRAY=(
    --a 1  # --hidden 2
    --b ${TP}
)
ARGS="
    --c $GBS \
    --d '$PP' \s
"
ARGS+=" --e ${UNSET:-9} ${PP:-9}"
if [ "$NAME" != "None" ]; then
    KIND=named
    if [[ $TP -le 1 ]]; then KIND=small; elif [ $TP -eq 2 ]; then KIND=two; else KIND=large; fi
else
    KIND=none
fi
if [ -z "$EMPTY" ]
then
    ARGS="$ARGS --f"
fi
launch $ARGS ${ARRAY[@]} "${ARRAY[@]}" \
    --g "$NAME" $NAME '$NAME' a\ b "" $EMPTY --h=$KIND "x"'y'z#w 2>&1 | cat
"""
LAUNCH = (
    "torchrun $D $base/pretrain_gpt.py \\\n  --lr 1 --swiglu \\\n --spec a b --lr=2 | tee log\n"
)


def test_words_are_those_of_bash():
    command = ["bash", "-c", f"launch() {{ printf '%s\\n' \"$@\"; }}\n{SCRIPT}"]
    wanted = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    (found,) = [words[1:] for words in commands(SCRIPT) if words[:1] == ["launch"]]
    assert found == wanted and "--h=two" in found


@pytest.mark.parametrize("saved", [{}, {"newline": "\r\n"}, {"encoding": "utf-8-sig"}])
def test_a_script_is_read_and_not_run(tmp_path, saved):
    mark, path = tmp_path / "ran", tmp_path / "a.sh"
    path.write_text(f"D=$(touch {mark})`touch {mark}`\ntouch {mark}\n{LAUNCH}", **saved)
    launcher, flags = read_launch(path)
    assert launcher == "pretrain_gpt" and not mark.exists()
    assert list(flags.items()) == [("swiglu", []), ("spec", ["a", "b"]), ("lr", ["2"])]


def test_a_script_that_only_names_a_launcher_launches_none(tmp_path):
    (tmp_path / "a.sh").write_text("cp pretrain_gpt.py old.py\n# torchrun pretrain_gpt.py\n")
    assert read_launch(tmp_path / "a.sh") is None


@pytest.mark.parametrize("text", ["A=x\n" + "A=$A$A\n" * 64, "#" * 2**20], ids=["variable", "file"])
def test_text_past_the_limit_is_refused(text):
    with pytest.raises(AdapterError, match="has over 262,144 characters"):
        list(commands(text))


def test_shrinking_keeps_every_flag_and_every_kind_of_parallelism():
    sizes = {"tensor-model": 8, "pipeline-model": 16, "context": 1, "expert-model": 32}
    given = {f"{name}-parallel-size": [str(n)] for name, n in sizes.items()}
    given |= {"num-layers": ["64"], "noop-layers": ["0,62,63"], "num-experts": ["256"]}
    given |= {"lr": ["1e-6"], "fix-router": [], "hidden-size": ["wide"]}
    small = shrink(given)
    assert small == given | {
        **{f"{name}-parallel-size": [str(min(n, 2))] for name, n in sizes.items()},
        **{"num-layers": ["4"], "noop-layers": ["0,3"], "num-experts": ["8"]},
    }
    assert (fewest_ranks(given), fewest_ranks(small)) == ((4096, 32), (8, 2))
