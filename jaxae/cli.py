"""The command line: `jaxae train`."""

import argparse
import contextlib
import dataclasses
import gc
import itertools
import json
import logging
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import jax
import numpy as np
import platformdirs

import jaxae
from jaxae import datasets, recipes
from jaxae.core.names import ERRORS, NOISES
from jaxae.core.pytrees import at_step
from jaxae.recipes import AnyRecipe

SETTINGS = {
    "sparsity": "the target mean activation, rho",
    "sparsity_weight": "the weight of the KL term, beta",
    "weight_decay": "lambda",
    "corruption": "the level of input noise",
    "l1": "the weight of the codes' L1 norm",
    "contraction": "the weight of the contractive penalty",
}
# What a run leaves in checkpoints/, whole or half-written.
_CHECKPOINT_FILE = re.compile(
    r"\.?(layer-\d+|head|finetune|fit)\.safetensors(\.\w+\.partial)?|metrics\.json|\.DS_Store"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxae: error: {message}\n")


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


_sizes.__name__ = "layer size"  # argparse shows this in its error


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxae", description=jaxae.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("train", help="train a classifier by a recipe").add_argument
    sources = "digits (the default), mnist, fashion-mnist, a folder of data files, or an .npz"
    add("data", nargs="?", default="digits", metavar="DATA", help=sources)
    add("--split", metavar="NAME", help="one of several sets in a folder, such as EMNIST's letters")
    add("--recipe", default="sparse", choices=recipes.RECIPES, help="default: sparse")
    add("--labels", type=int, metavar="N", help="keep the labels of only so many training rows")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="an empty or new folder; default: a new one in runs/",
    )
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--resume", action="store_true", help="continue the interrupted run in --out")
    add("--hidden", type=_sizes, nargs="+", metavar="N", help="layer sizes, such as 200 200")
    for name, meaning in SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=float, metavar="X", help=f"pretraining: {meaning}")
    add("--noise", choices=NOISES, help="pretraining: the kind of input noise")
    add("--error", choices=ERRORS, help="pretraining: reconstruction error")
    return parser


def _is_interrupted(folder: Path) -> bool:
    """Goes by the files' names, since a resumed run ends by deleting checkpoints/."""
    saved = [_CHECKPOINT_FILE.fullmatch(path.name) for path in folder.glob("checkpoints/*")]
    return bool(saved) and all(saved) and not (folder / "metrics.json").exists()


def _folder(args: argparse.Namespace) -> Path:
    """The output folder, known to hold no other run."""
    if args.out is None:
        if args.resume:
            raise ValueError("--resume needs --out, the folder of the interrupted run")
        names = (
            f"{args.split or Path(args.data).stem}-{args.recipe}-{i}" for i in itertools.count(1)
        )
        return next(path for name in names if not (path := Path("runs", name)).exists())
    folder = args.out.expanduser()
    interrupted = _is_interrupted(folder)
    if interrupted and not args.resume:
        raise ValueError(f"{folder} holds an interrupted run; add --resume, or change --out")
    if not interrupted and folder.is_dir() and any(folder.iterdir()):
        raise ValueError(f"{folder} already holds a finished run or other files; change --out")
    return folder


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _writing_to(folder: Path, exist_ok: bool) -> Iterator[None]:
    """Makes `folder` and its checkpoints/. Afterwards removes what it made that is still empty."""
    with contextlib.ExitStack() as cleanup:
        try:
            for path in (*reversed(folder.parents), folder, folder / "checkpoints"):
                try:
                    path.mkdir()
                except OSError:
                    if not path.is_dir() or (path == folder and not exist_ok):
                        raise
                else:
                    cleanup.callback(_remove_if_empty, path)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ValueError(f"cannot write to {folder}: {error.strerror}; change --out") from None
        try:
            yield
        except KeyboardInterrupt:
            advice = f"to continue, add --out {folder} --resume"
            state = advice if _is_interrupted(folder) else "there is no checkpoint to resume from"
            print(f"interrupted; {state}", file=sys.stderr)
            raise


def _draw(folder: Path, data: datasets.Dataset, result: recipes.Result, recipe: AnyRecipe) -> None:
    from jaxae import plots

    plots.filters(result.stack or result.model, data.image_shape).savefig(folder / "filters.png")
    plots.learning_curves(result.histories).savefig(folder / "learning_curves.png")
    if isinstance(recipe, recipes.LadderRecipe):  # its decoder is not kept
        return
    x, first = (data.x_test[:10] - result.shift) / result.scale, result.stack[0]
    goal = recipe.objective
    level = at_step(goal.corruption, 0)
    noisy = jaxae.corrupt(jax.random.key(0), x, level, goal.noise) if level else None
    plots.reconstructions(first, x, noisy, data.image_shape).savefig(folder / "reconstructions.png")


def _changed(recipe: AnyRecipe, changes: dict[str, float | str]) -> AnyRecipe:
    if isinstance(recipe, recipes.Recipe):
        return dataclasses.replace(recipe, objective=recipe.objective.replace(**changes))
    if changes:
        option = min(changes).replace("_", "-")
        raise ValueError(f"--{option} is for pretraining, and the ladder has none; leave it out")
    return recipe


def _guessing(data: datasets.Dataset) -> float:
    return float((data.y_test == np.bincount(data.y).argmax()).mean())


def _train(args: argparse.Namespace) -> None:
    if not 0 <= args.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    data = datasets.load(args.data, split=args.split)
    recipe = recipes.RECIPES[args.recipe](data)
    changes = {
        n: v for n, v in vars(args).items() if n in (*SETTINGS, "noise", "error") and v is not None
    }
    hidden = tuple(itertools.chain(*args.hidden)) if args.hidden else recipe.hidden
    recipe = _changed(dataclasses.replace(recipe, hidden=hidden), changes)  # type: ignore[arg-type]
    settings = {"data": args.data, "recipe": args.recipe, "seed": args.seed}
    settings |= {name: value for name in ("split", "labels") if (value := vars(args)[name])}
    folder = _folder(args)
    with _writing_to(folder, exist_ok=args.out is not None):
        held_out = " (held out, as the data has no test split)" if data.held_out else ""
        print(f"{args.data}: {len(data.x)} training rows, {len(data.x_test)} test rows{held_out}")
        key, checkpoints = jax.random.key(args.seed), folder / "checkpoints"
        result = recipes.train(key, data, recipe, args.labels, checkpoint=checkpoints)
        settings["hidden"] = [len(layer.b) for layer in result.model.encoders]
        jaxae.save(folder / "model.safetensors", result.model)
        _draw(folder, data, result, recipe)
        metrics = result.metrics | settings | changes | {"test_rows_held_out": data.held_out}
        partial = checkpoints / "metrics.json"  # its arrival marks the run as finished
        partial.write_text(json.dumps(metrics, indent=2) + "\n")
        partial.replace(folder / "metrics.json")
        shutil.rmtree(checkpoints)
    stages = {"before fine-tuning: ": "_before_finetuning", " after fine-tuning: ": ""}
    for when, suffix in stages.items() if result.stack else [("", "")]:
        train, test = (metrics[f"{split}_accuracy{suffix}"] for split in ("train", "test"))
        print(f"{when}train accuracy {train:.2%}, test accuracy {test:.2%}")
    print(f"always guessing the commonest class: test accuracy {_guessing(data):.2%}")
    print(f"trained in {metrics['seconds']:.1f} s; the model, metrics and pictures are in {folder}")


def _report(kind: str, message: object) -> None:
    print(f"jaxae: {kind}:", *str(message).split(), file=sys.stderr)


@contextlib.contextmanager
def _terse_messages() -> Iterator[None]:
    """Warnings as one line each and no log commentary, until the block ends."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))  # a download has a bar
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:  # -W and PYTHONWARNINGS have the last word
                warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            yield
    finally:
        logging.disable(disabled)


def _keep_compiled_programs() -> None:
    """In the user's cache folder, unless they have chosen another, or that cannot be written."""
    folder = platformdirs.user_cache_path("jaxae") / "compiled"
    with contextlib.suppress(OSError):
        if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
            folder.mkdir(0o700, parents=True, exist_ok=True)  # whoever can write here can run code
            tempfile.TemporaryFile(dir=folder).close()
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if argv is None:  # the process is ours
        _keep_compiled_programs()
        gc.freeze()  # or the collector goes through all that was imported, now and at exit
    try:
        with _terse_messages():
            _train(args)
    except (ValueError, OSError) as error:
        _report("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
