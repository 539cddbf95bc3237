"""``lifelong-train``: learn a stream, and leave a model and a report."""

import json
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from torch import Tensor

from torch_lifelong.cli.config import PARTS, create_learner, key_of, plain, refuse_idle_parts
from torch_lifelong.cli.data import open_curriculum, open_model, warn_of_known_tasks
from torch_lifelong.cli.fingerprints import fingerprint, split_fingerprint
from torch_lifelong.cli.folder import CHECKPOINT, SUMMARY, claimed, output_folder
from torch_lifelong.cli.hardware import requested_hardware
from torch_lifelong.cli.job import launched_job
from torch_lifelong.cli.stream import read_stream
from torch_lifelong.cli.team import RankContext, run_ranks
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.model import Model, serialization
from torch_lifelong.model.serialization import model_file
from torch_lifelong.report import text
from torch_lifelong.runs.data import Splits
from torch_lifelong.utils import distributed


def run(hydra_config: DictConfig) -> float | None:
    """Run the command, and return the score for any sweeper that wants it."""
    config, typed = plain(hydra_config), list(HydraConfig.get().overrides.task)
    if config["model"] is None:
        refuse_idle_parts(hydra_config, typed)
    if "curricula" in config:
        raise InputError("This experiment is for lifelong-compare.")
    job = launched_job()
    hardware = requested_hardware(config["trainer"], job)
    return run_ranks(partial(_train, config, typed, output_folder(config["out"])), hardware, job)


def _train(
    config: dict[str, Any], typed: list[str], folder: Path, context: RankContext
) -> float | None:
    """Do one rank's part. Only the first touches the folder."""
    folder = distributed.all_gather_object(folder)[0]  # a default name holds each rank's own time
    if config["extraction"]["device"] == "auto":
        config["extraction"]["device"] = str(context.device)
    model = open_model(config)
    if config["model"] is not None:
        _keep_saved_learner(config, typed, model, folder)
    data, remarks = _read(model, config)
    open_curriculum(config, data).check(model.learner, data.train)
    config["fingerprint"] = fingerprint(data, model)
    config["split_fingerprint"] = split_fingerprint(data)
    if len(set(distributed.all_gather_object(config["fingerprint"]))) > 1:
        raise InputError("The ranks have read different data or models. Give all the same files.")

    with nullcontext() if distributed.rank() else claimed(folder, config):
        board = None
        if not distributed.rank_zero_call((folder / SUMMARY).exists):
            # Imported late, so that a mistake is reported without waiting for Lightning.
            from torch_lifelong.cli.fit import fit

            board = fit(model.learner, data, config, folder, context)
        if distributed.rank():
            return None
        if board is None:
            print(f"This run has already finished in {folder}; overwrite=true runs it again.")
            summary = json.loads((folder / SUMMARY).read_bytes())
        else:
            from torch_lifelong.cli.results import write_results

            with distributed.alone():
                summary = write_results(folder, model, data, board, config, remarks)
        (folder / CHECKPOINT).unlink(missing_ok=True)

    if summary["score"] is not None:
        print(f"\n{text.aligned(text.score_rows(summary))}\n")
    print("\n".join([text.verdict(summary), *text.notes(summary)]))
    print(f"Model and report.html: {folder}")
    score: float | None = summary["score"]
    return score


def _read(model: Model, config: dict[str, Any]) -> tuple[Splits, list[str]]:
    """Read the stream and say how. Return it with those remarks and any warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputWarning)
        data = read_stream(model, config["data"], config["seed"])
        warn_of_known_tasks(model, data.train)
    assert model.encoding is not None
    cautions = list(dict.fromkeys(str(w.message) for w in caught if w.category is InputWarning))
    remarks = text.reading(model.encoding)
    if model.extractor:
        remarks.append(f"The extractor ran on {model.extraction.n_computed:,} new inputs.")
    print("\n".join(remarks), flush=True)
    for caution in cautions:
        warnings.warn(caution, InputWarning, stacklevel=1)
    return data, remarks + cautions


def _keep_saved_learner(
    config: dict[str, Any], overrides: list[str], model: Model, folder: Path
) -> None:
    """Refuse learner settings that the saved model would ignore, and record its own."""
    if model_file(str(config["model"])).resolve().parent == folder.resolve():
        raise InputError("out must be another folder than the model's, which stays as it is.")
    typed = set(map(key_of, overrides))
    if any(key.split(".")[0] == "extractor" for key in typed):
        raise InputError("Leave extractor out: the saved model keeps its own.")
    saved = _outline(serialization.get_config(model.learner))
    if keys := {key for key in typed if key.split(".")[0] in ("learner", "setting", *PARTS)}:
        asked = _outline(serialization.get_config(create_learner(config)))
        if asked["class"] != saved["class"] or (keys != {"learner"} and asked != saved):
            raise InputError(
                f"{min(keys)} cannot change: the saved model keeps its {saved['class']} as it is."
            )
    config["learner"] = saved


def _outline(described: Any) -> Any:
    """Leave out of a blueprint any networks, and keep to values that YAML holds."""
    if isinstance(described, dict):
        return {
            key: _outline(item)
            for key, item in described.items()
            if key not in ("extractor", "bank")
        }
    if isinstance(described, list | tuple):
        return list(map(_outline, described))
    return described.tolist() if isinstance(described, Tensor) else described
