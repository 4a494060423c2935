import contextlib
import json
import logging
import signal
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import jaxae
from jaxae.cli import main


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def contents(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_the_default_run(tmp_path, capsys, digits):
    assert main(["train"]) == main(["train"]) == 0
    first, second = sorted((tmp_path / "runs").iterdir())
    result = metrics(first)
    assert result["test_accuracy"] >= 0.97
    assert result["test_accuracy_before_finetuning"] > 0.85
    assert result["layer_losses"] == metrics(second)["layer_losses"]
    predicted = np.asarray(jaxae.predict(jaxae.load(first / "model.safetensors"), digits.x_test))
    assert (predicted == digits.y_test).mean() == result["test_accuracy"]
    assert len(list(first.glob("*.png"))) == 3
    printed = capsys.readouterr().out
    assert "held out" in printed
    assert "commonest class: test accuracy 10." in printed
    assert (
        main(["train", "--out", str(first)])
        == main(["train", "--out", str(first), "--resume"])
        == 1
    )
    assert metrics(first) == result


@pytest.mark.parametrize("recipe", ["ufldl", "denoising"])
def test_recipes_on_a_table_in_its_own_units(tmp_path, digits, recipe):
    scales = np.geomspace(1e-3, 1e3, 64)
    table = (digits.x - 3) * scales
    table[:2] = -99999  # in every column
    np.savez("table.npz", X=table, y=digits.y)
    assert main(["train", "table.npz", "--recipe", recipe, "--hidden", "40", "--out", "out"]) == 0
    model = jaxae.load("out/model.safetensors")
    assert (jaxae.predict(model, (digits.x_test - 3) * scales) == digits.y_test).mean() > 0.93


def test_the_saved_model_takes_the_rows_of_an_eight_bit_table(tmp_path, digits):
    x, x_test = ((16 * part).astype("uint8") for part in (digits.x, digits.x_test))
    np.savez("table.npz", x=x, y=digits.y, x_test=x_test, y_test=digits.y_test)
    assert main(["train", "table.npz", "--hidden", "40", "--out", "out"]) == 0
    predicted = np.asarray(jaxae.predict(jaxae.load("out/model.safetensors"), x_test))
    assert (predicted == digits.y_test).mean() == metrics(tmp_path / "out")["test_accuracy"] > 0.93


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "unknown data set"),
        (["--sparsity", "2"], "sparsity must be"),
        (["--hidden", "0"], "hidden must be"),
        (["--recipe", "denoising", "--sparsity-weight", "3"], "needs sigmoid units"),
        (["--out", "file/inside"], "cannot write to"),
        (["--resume"], "needs --out"),
        (["--split", "letters"], "digits is one set"),
        ([".", "--split", "letters"], "has no split 'letters'"),
    ],
)
def test_errors_are_one_line_and_leave_nothing_behind(tmp_path, capsys, arguments, message):
    (tmp_path / "file").touch()
    assert main(["train", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.glob("runs/*"))
    assert contents(tmp_path) == ["file"]


def fail_in_training(monkeypatch, error, saving=None):
    def train(*_, checkpoint):
        if saving:
            (checkpoint / saving).touch()
        raise error

    monkeypatch.setattr(jaxae.recipes, "train", train)


@pytest.mark.parametrize("error", [ValueError, OSError, KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("out", ["mine", "mine/a/b", "a/b", "a/../mine", "a/" + "b" * 300])
def test_a_failure_removes_only_the_folders_it_made(monkeypatch, tmp_path, capsys, error, out):
    (tmp_path / "mine").mkdir()
    fail_in_training(monkeypatch, error)
    with contextlib.suppress(MemoryError):
        assert main(["train", "--out", out]) != 0
    assert contents(tmp_path) == ["mine"]
    assert "--resume" not in capsys.readouterr().err


def test_an_interruption_keeps_its_checkpoint(monkeypatch, tmp_path, capsys):
    fail_in_training(monkeypatch, KeyboardInterrupt, saving="layer-1.safetensors")
    assert main(["train", "--out", "a/b"]) == 130
    assert (tmp_path / "a/b/checkpoints/layer-1.safetensors").exists()
    assert "add --out a/b --resume" in capsys.readouterr().err


def test_resume_does_not_adopt_a_users_own_checkpoints(tmp_path, capsys):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/epoch-9.safetensors").touch()
    assert main(["train", "--out", ".", "--resume"]) == 1
    assert "other files" in capsys.readouterr().err
    assert contents(tmp_path) == ["checkpoints", "checkpoints/epoch-9.safetensors"]


@pytest.mark.filterwarnings("default::RuntimeWarning")
def test_warnings_are_one_line_and_no_global_state_changes(monkeypatch, capsys):
    class Idle(UserWarning):
        pass

    def train(*_, **__):
        warnings.warn("layer 1\n  learned nothing", Idle, stacklevel=1)
        warnings.warn("overflow", RuntimeWarning, stacklevel=1)
        raise ValueError("stop")

    def global_state():
        return warnings.showwarning, list(warnings.filters), logging.root.manager.disable

    monkeypatch.setattr(jaxae.recipes, "train", train)
    monkeypatch.setattr(sys, "warnoptions", [])
    before = global_state()
    for _ in range(2):
        assert main(["train"]) == 1
        assert capsys.readouterr().err.splitlines() == [
            "jaxae: warning: layer 1 learned nothing",
            "jaxae: warning: overflow",
            "jaxae: error: stop",
        ]
    assert global_state() == before


def test_the_command_keeps_its_programs_for_the_next_run(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    kept = []
    for out in ("first", "second"):
        command = [sys.executable, "-m", "jaxae", "train", "--hidden", "8", "--out", out]
        assert not subprocess.run(command, capture_output=True, check=True).stderr
        kept.append(contents(tmp_path / "cache/jaxae/compiled"))
    assert any("_run_block" in name for name in kept[0])
    assert kept[0] == kept[1]
    assert (tmp_path / "cache/jaxae/compiled").stat().st_mode & 0o077 == 0
    first, second = (metrics(tmp_path / out)["layer_losses"] for out in ("first", "second"))
    assert first == second


# Signals itself at its n-th write of a file: after the bytes, before they are put in place.
VICTIM = """
import itertools, os, signal, sys
from jaxae import cli
from jaxae.training import checkpoints
checkpoints.Checkpoint.is_due = lambda self: True
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
writes, (sent, last) = itertools.count(1), map(int, sys.argv[1:3])
os.fsync = lambda file: next(writes) == last and os.kill(os.getpid(), sent)
sys.exit(cli.main(sys.argv[3:]))
"""


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="bit for bit is promised on CPU")
def test_killed_and_interrupted_runs_resume_bit_for_bit(tmp_path, capsys):
    command = ["train", "--hidden", "16", "--out", "out"]
    for sent, write, code in ((signal.SIGKILL, 20, -9), (signal.SIGINT, 40, 130)):
        victim = [sys.executable, "-c", VICTIM, str(int(sent)), str(write), *command, "--resume"]
        assert subprocess.run(victim, timeout=120).returncode == code
    assert (tmp_path / "out/checkpoints/finetune.safetensors").exists()
    assert main(command) == main([*command, "--resume", "--seed", "1"]) == 1
    assert "from another run" in capsys.readouterr().err
    assert main([*command, "--resume"]) == main([*command[:-1], "whole"]) == 0
    resumed, whole = (jaxae.load(f"{name}/model.safetensors") for name in ("out", "whole"))
    assert jax.tree.all(jax.tree.map(np.array_equal, resumed, whole))


@pytest.mark.parametrize(("recipe", "least"), [("ladder", 0.9), ("denoising", 0.8)])
def test_only_the_labels_asked_for_are_used(tmp_path, digits, recipe, least):
    known = jaxae.recipes._drawn(jax.random.key(0), digits.y, 60)
    assert (np.bincount(digits.y[known]) == 6).all()
    np.savez(
        "data.npz", x_train=digits.x, y_train=digits.y, x_test=digits.x_test, y_test=digits.y_test
    )
    line = ["train", "data.npz", "--recipe", recipe, "--labels", "60", "--hidden", "64,32"]
    assert main([*line, "--out", "out"]) == 0
    result = metrics(tmp_path / "out")
    assert (result["labels"], result["hidden"]) == (60, [64, 32])
    assert result["test_accuracy"] > least
    assert result["train_accuracy"] < 0.98  # with every label, it would be above
    assert (tmp_path / "out/filters.png").exists()


def test_labels_are_drawn_in_proportion_and_from_every_class():
    y = np.repeat([0, 1, 3], [900, 98, 2])
    first, second = (jaxae.recipes._drawn(jax.random.key(seed), y, 51) for seed in (0, 1))
    assert np.bincount(y[first]).tolist() == [45, 5, 0, 1]
    assert len(set(first) | set(second)) > 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--labels 9", "labels must be from 10"),
        ("--labels 5000", "one for each training row"),
        ("--recipe ladder --l1 1", "--l1 is for pretraining"),
    ],
)
def test_a_bad_number_of_labels_or_a_setting_that_the_ladder_lacks(capsys, options, message):
    assert main(["train", *options.split()]) == 1
    assert message in capsys.readouterr().err
