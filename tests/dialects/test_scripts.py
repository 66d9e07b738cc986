"""Shell scripts that keep their flags in arrays and variables. bash says what each one launches."""

import subprocess

import pytest

import schuss

HEAD = """#!/bin/bash
set -eu; mkdir -p out  # it's made once
LR=1e-3
TRAIN=(
    --optimizer adamw --train-iters 1000  # or --train-iters 5 (a test)
    --lr ${LR} --min-lr="1e-4"
    --bf16
)
"""
SCRIPTS = {
    "arrays": 'MORE=(--clip-grad 2)\ntorchrun gpt.py ${TRAIN[@]} \\\n  "${MORE[@]}" | cat\necho --lr 5',
    "the command's order": "LATE=(--lr 2)\nUNUSED=(--lr 3)\ntorchrun gpt.py ${LATE[*]} ${TRAIN[@]}",
    "appended": 'MORE=(--lr 2)\nTRAIN+=("${MORE[@]}" "--clip-grad 3")\ntorchrun gpt.py ${TRAIN[@]}',
    "replaced": "declare -a MORE=(--lr 2)\nMORE=(--clip-grad 3)\ntorchrun gpt.py ${TRAIN[@]} ${MORE[@]}",
    "text": 'A="--clip-grad 2 \\\n --seed 1"\nA="$A --lr 3"\nRUN="torchrun gpt.py ${TRAIN[@]} $A"\n$RUN',
    "a branch without ours": "if true; then TRAIN+=(--seed $((1 + 2))); fi\ntorchrun gpt.py ${TRAIN[@]}",
    "all in one branch": "if true; then\nTRAIN+=(--lr 2)\ntorchrun gpt.py ${TRAIN[@]}\nfi",
    "settled later": "true && TRAIN+=(--lr 2)\ntorchrun gpt.py ${TRAIN[@]} --lr 3",
    "a document": 'cat <<EOF >out/ds.json\n{"it\'s": 1}\nEOF\ntorchrun gpt.py ${TRAIN[@]}',
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", SCRIPTS)
def test_a_script_gives_the_flags_that_bash_passes(case, tmp_path):
    script = HEAD + SCRIPTS[case]
    (tmp_path / "train.sh").write_text(script.replace("\n", "\r\n"))
    launcher = "torchrun() { printf '%s\\n' \"$@\" >words; }\n"
    subprocess.run(["bash", "-c", launcher + script], cwd=tmp_path, check=True, capture_output=True)
    expected = schuss.load_recipe((tmp_path / "words").read_text().splitlines())
    assert schuss.load_recipe(tmp_path / "train.sh") == expected


@pytest.mark.parametrize(
    "flag",
    [
        """--lr_scheduler_kwargs '{"min_lr": 0.25}'""",
        """--lr_scheduler_kwargs='{"min_lr": 0.25}'""",
        r'''--lr_scheduler_kwargs "{\"min_lr\": 0.25}"''',
    ],
)
def test_a_value_keeps_its_inner_quotes_and_spaces(flag):
    script = f"LR=1\npython sft.py --learning_rate=$LR --max_steps 9 {flag} --lr_scheduler_type"
    assert schuss.load_recipe(f"{script} 'cosine_with_min_lr'").lr_at(9) == 0.25


def test_arrays_alone_are_read_in_their_order():
    assert schuss.load_recipe(HEAD + "MORE=(--lr 2)").lr_at(0) == 2


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("if a; then TRAIN+=(--lr 2); fi", "'--lr'.*a condition of the script"),
        ("if a; then b; else TRAIN=(); fi", "a condition of the script"),
        ("a && TRAIN+=(--use-distributed-optimizer)", "a condition of the script"),
        ("case $1 in a) LR=2;; esac\nTRAIN+=(--lr $LR)", "'--lr'.*a condition of the script"),
        ("TRAIN[5]=2", "a condition of the script"),
        ("torchrun gpt.py ${TRAIN[@]} --lr 2", "'--lr'.*a condition of the script"),
        ("for LR in 1 2; do b; done\nTRAIN+=(--lr $LR)", "'--lr'.*not expanded"),
        ("TRAIN+=(--lr ${RATE:-1})", "'--lr'.*not expanded"),
        ("TRAIN+=(--lr $(touch made))", "'--lr'.*not expanded"),
        ("MORE=(--lr 2", "shell script"),
        ("TRAIN+=(${TRAIN[@]})\n" * 40, "200,000 values"),
        ("if a; then " * 200 + "b" + "; fi" * 200, "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_what_only_running_the_script_would_settle_is_refused(lines, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=cause):
        schuss.load_recipe(f"{HEAD}{lines}\ntorchrun gpt.py ${{TRAIN[@]}}")
    assert not (tmp_path / "made").exists()
