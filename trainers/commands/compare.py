"""The `compare` command: one table and one plot over finished runs."""

from collections.abc import Sequence
from pathlib import Path

from certlight.errors import InputError, require
from certlight.trainers.reporting.comparison import write_comparison
from certlight.trainers.reporting.comparison_rows import load_comparison_rows
from certlight.trainers.runtime.run_directory import create_run_directory

_DEFAULT_TRANSFER_ATTACKS = ("fgsm", "mi-fgsm")
_DEFAULT_FUSION = "logits"


def compare_runs(
    runs: Sequence[str],
    *,
    out: Path | None = None,
    transfer: bool = False,
    sources: Sequence[str] = (),
    attacks: Sequence[str] = (),
    fusion: str = _DEFAULT_FUSION,
    overrides: Sequence[str] = (),
) -> None:
    """Compare finished runs in one table and one plot.

    Args:
        runs: Run directories, or directories of them. With --transfer, a run may also be timm/<model> or
            hf/<repository>.
        out: The output directory. The default is a new one under runs/.
        transfer: Compute a transfer matrix instead: attack each source, and evaluate every run on those examples. It
            uses the data and the threat of the first run, unless --config or --section.key VALUE override them.
        sources: The networks on which --transfer generates examples. A+B is an ensemble. The default is the runs.
        attacks: The attacks of --transfer, each a name or {name: ..., steps: ...}. The default is fgsm and mi-fgsm.
        fusion: What the ensembles of --transfer average: logits, predictions or loss.
        overrides: The --config and --section.key VALUE arguments of --transfer.
    """
    require(runs, "compare needs at least one run; got none.")
    if transfer:
        # Imported here because only the transfer matrix needs the data and the networks.
        from certlight.trainers.commands.transfer import compare_transfer

        compare_transfer(runs, sources or runs, attacks or _DEFAULT_TRANSFER_ATTACKS, fusion, overrides, out)
        return
    if overrides:
        raise InputError(f"{overrides[0]} is not an option of compare. Config keys need --transfer.")
    require(not sources, "--sources needs --transfer.")
    require(not attacks, "--attacks needs --transfer.")
    require(fusion == _DEFAULT_FUSION, "--fusion needs --transfer.")
    rows = load_comparison_rows([Path(run) for run in runs])
    write_comparison(rows, out or create_run_directory(Path("runs"), "comparison"))
