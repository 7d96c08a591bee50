"""The command line's grammar. Nothing heavy is imported until a command runs, so that --help is instant."""

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import kernax


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(add_help=False, allow_abbrev=False, **options)  # -h is LIBSVM's shrinking
        self.add_argument("--help", action="help", help="show this help")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def count_or_word(text: str) -> int | str:
    return text if text in ("auto", "all") else int(text)


def number_or_word(text: str) -> float | str:
    return text if re.fullmatch(r"scale|auto|[\d.]+ ?[kKmMgGtT][bB]", text) else float(text)


def label_and_weight(text: str) -> tuple[float, float]:
    label, weight = map(float, text.split("="))
    return label, weight


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as in svm-train").add_argument
    add(
        "-s",
        dest="type",
        type=int,
        choices=range(5),
        metavar="TYPE",
        help="0 C-SVC (default), 1 nu-SVC, 2 one-class, 3 epsilon-SVR, 4 nu-SVR",
    )
    add(
        "-t",
        dest="kernel_number",
        type=int,
        choices=range(5),
        default=2,
        metavar="KERNEL",
        help="0 linear, 1 polynomial, 2 RBF (default), 3 sigmoid, 4 precomputed",
    )
    add("-d", dest="degree", type=int, default=3, help="(default 3)")
    add("-g", dest="gamma", type=number_or_word, help="a number, or scale (default 1 / the largest index)")
    add("-r", dest="coef0", type=float, default=0.0, help="(default 0)")
    add("-c", dest="C", type=float, help="(default 1)")
    add("-n", dest="nu", type=float, help="(default 0.5)")
    add("-p", dest="epsilon", type=float, help="the SVR tube's half-width (default 0.1)")
    add(
        "-m",
        dest="cache_size",
        type=float,
        metavar="MB",
        help="for cached kernel values (default: as needed)",
    )
    add("-e", dest="tol", type=float, help="the stopping tolerance (default 0.001)")
    add("-h", dest="shrinking", type=int, choices=(0, 1), help="shrinking (default 1)")
    add("-b", dest="probability", type=int, choices=(0, 1), default=0, help="fit probabilities (default 0)")
    add(
        "--weight",
        dest="weights",
        type=label_and_weight,
        action="append",
        default=[],
        metavar="LABEL=WEIGHT",
        help="or -wLABEL WEIGHT: multiply C for this class",
    )
    add("-v", dest="folds", type=int, help="cross-validate on this many folds")
    add("-q", dest="quiet", action="store_true", help="print only results and errors")
    add = parser.add_argument_group("beyond LIBSVM").add_argument
    add("--kernel", help="any kernel's name, such as matern or laplacian")
    add("--loss", help="minimise this loss, such as hinge, logistic, huber or quantile")
    add("--ridge", dest="alpha", type=float, metavar="ALPHA", help="fit kernel ridge with this penalty")
    add("--solver", choices=("auto", "sgd", "exact"), help="for --loss (default auto)")
    add("--centers", dest="n_centers", type=count_or_word, metavar="N", help="a number, all or auto")
    add("--max-centers", type=int, metavar="N", help="the most that auto may choose")
    add("--multi-class", choices=("joint", "ovr"), help="for --loss (default joint)")
    add("--delta", type=float, help="for --loss huber (default 1)")
    add("--quantile", type=float, help="for --loss quantile (default 0.5)")
    add("--max-iter", type=int, metavar="N", help="a limit on the solver's iterations")
    add("--max-time", type=float, metavar="SECONDS", help="keep the best model so far after this long")
    add("--checkpoint", metavar="FOLDER", help="go on from here if the same command was killed")
    add("--memory-budget", type=number_or_word, metavar="SIZE", help="megabytes, or such as 2GB")
    add("--device", help="cpu, gpu, gpu:1, or gpu:0,1 to share the rows")
    add("--seed", type=int, default=0, help="for centres and folds (default 0)")
    add(
        "--format",
        choices=("libsvm", "kernax"),
        help="of the model file (default: libsvm, if it can hold the model)",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="kernax", description="Kernel machines, with the flags and files of LIBSVM's tools."
    )
    parser.add_argument("--version", action="version", version=f"kernax {kernax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    train = command("train", "fit a model, as svm-train does")
    train.add_argument("data", help="the training file")
    train.add_argument(
        "model", nargs="?", help="the file to write (default: the data's name and .model, in this folder)"
    )
    _add_model_options(train)

    add = command("predict", "apply a model, as svm-predict does").add_argument
    add("-b", dest="probability", type=int, choices=(0, 1), default=0, help="write probabilities (default 0)")
    add("-q", dest="quiet", action="store_true", help="print only errors")
    add("--device", help="cpu, gpu or gpu:1")
    add("data", help="the test file")
    add("model", help="a file from kernax train, svm-train or kernax.save")
    add("output", help="the file to write")

    add = command("scale", "scale each feature to a range and print the rows, as svm-scale does").add_argument
    add("-l", dest="lower", type=float, default=-1.0, help="(default -1)")
    add("-u", dest="upper", type=float, default=1.0, help="(default 1)")
    add(
        "-y",
        dest="target_limits",
        type=float,
        nargs=2,
        metavar=("LOWER", "UPPER"),
        help="scale the labels too",
    )
    add("-s", dest="save", metavar="FILE", help="save the ranges")
    add("-r", dest="restore", metavar="FILE", help="use saved ranges")
    add("data", help="the file to scale")

    tune = command("tune", "find C, gamma and epsilon by gradient descent, in place of grid.py")
    tune.add_argument("data", help="the training file")
    tune.add_argument("model", nargs="?", help="a file to write the tuned model to")
    tune.add_argument("--per-feature", action="store_true", help="try a gamma for each feature too")
    _add_model_options(tune)

    command("info", "describe a model file, or the versions and devices found").add_argument(
        "model", nargs="?"
    )
    return parser


def _joined(words: Sequence[str]) -> Iterator[str]:
    """argparse cannot read -wLABEL."""
    remaining = iter(words)
    for word in remaining:
        if re.fullmatch(r"-w[-+]?[\d.]+", word):
            yield f"--weight={word[2:]}={next(remaining, '')}"
        else:
            yield word


def main(words: Sequence[str] | None = None) -> None:
    options = build_parser().parse_args(list(_joined(sys.argv[1:] if words is None else words)))

    def as_line(message: object) -> str:
        return f"kernax {options.command}: {' '.join(str(message).split())}"

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                as_line(f"warning: {message}"), file=sys.stderr
            )
            importlib.import_module(f"kernax.cli.{options.command}").run(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(141)
    except OSError as error:
        sys.exit(as_line(f"{error.filename}: {error.strerror}" if error.filename else error))
    except (ValueError, TypeError, MemoryError) as error:
        sys.exit(as_line(error))
    except KeyboardInterrupt:
        sys.exit(130)
