"""Records as JSON files: format 1, which docs/format.md describes."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tune_policies.errors import NewerFormatError, RecordError
from tune_policies.records import layout
from tune_policies.records.plain import from_json, to_json
from tune_policies.records.types import Best, Entry, File, Manifest, Run
from tune_policies.rules import arguments
from tune_policies.rules.scores import Objective
from tune_policies.stores.store import Store
from tune_policies.text import cause

FORMAT = 1

_T = TypeVar("_T")
_OUTSIDE = re.compile(r"^[/\\]|^[a-zA-Z]:[/\\]|(^|[/\\])\.{1,2}([/\\]|$)|//|\0|^$")


def checksum(document: Mapping[str, Any]) -> str:
    """Over the content, so a record whose spacing or line ends were changed still reads."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()


def write(store: Store, path: str, content: Mapping[str, Any]) -> None:
    document = to_json({"format": FORMAT, **content})
    document["checksum"] = checksum(document)
    store.write(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")


def read(store: Store, path: str, parse: Callable[[dict[str, Any]], _T]) -> _T | None:
    """The record, or None if there is no such file."""
    try:
        data = store.read(path)
    except FileNotFoundError:
        return None
    try:
        document = json.loads(data)
        if (version := _typed(document["format"], int)) > FORMAT:
            raise NewerFormatError(
                f"{store.url(path)} is in format {version}, which is newer than this release "
                f"reads ({FORMAT}). Upgrade tune-policies."
            )
        if document["checksum"] != checksum(document):
            raise ValueError("its checksum does not match")
        return parse(from_json(document))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RecordError(
            f"{store.url(path)} is cut off or was edited ({cause(error)}). Put the original back, "
            "or restore the run to have its records written again."
        ) from None


def write_best(store: Store, path: str, best: Best) -> None:
    header = {"kind": best.kind, "run": best.run, **_dump_objective(best.objective)}
    write(store, path, {**header, "score": best.entry.score(best.objective), **_dump(best.entry)})


def read_best(store: Store, path: str) -> Best | None:
    def parse(document: dict[str, Any]) -> Best:
        objective, entry = _objective(document), _entry(document)
        _typed(entry.scores[objective.metric], float, int)
        return Best(_run_id(document["run"]), document["kind"], objective, entry)

    return read(store, path, parse)


def write_manifest(store: Store, manifest: Manifest) -> None:
    content = {
        "run": manifest.run,
        "trial_id": manifest.trial_id,
        "objectives": list(map(_dump_objective, manifest.objectives)),
        "next_number": manifest.next_number,
        "foreign": sorted(manifest.foreign),
        "ended": manifest.ended,
        "last_result": manifest.last_result,
        "checkpoints": [_dump(replace(e, path=layout.name_of(e.path))) for e in manifest.entries],
    }
    write(store, layout.join(manifest.folder, layout.manifest(manifest.run)), content)


def read_manifest(store: Store, folder: str, run: str) -> Manifest | None:
    def parse(document: dict[str, Any]) -> Manifest:
        entries = [_entry(item) for item in document["checkpoints"]]
        for entry in entries:
            if layout.checkpoint_number(entry.path) is None:
                raise ValueError(f"{entry.path!r} is not one of Tune's checkpoint folders")
        return Manifest(
            run=run,
            folder=folder,
            trial_id=_typed(document["trial_id"], str),
            objectives=tuple(map(_objective, document["objectives"])),
            entries=tuple(replace(e, path=layout.join(folder, e.path)) for e in entries),
            next_number=_typed(document["next_number"], int),
            foreign=frozenset(document["foreign"]),
            ended=_typed(document["ended"], bool),
            last_result=document["last_result"],
        )

    return read(store, layout.join(folder, layout.manifest(run)), parse)


def write_run(store: Store, path: str, run: Run) -> None:
    content = {
        "id": run.id,
        "objectives": list(map(_dump_objective, run.objectives)),
        "state": run.state,
        "stop_reason": run.stop_reason,
        "counts": dict(run.counts),
    }
    write(store, path, content)


def read_run(store: Store, path: str) -> Run | None:
    def parse(document: dict[str, Any]) -> Run:
        return Run(
            id=_run_id(document["id"]),
            objectives=tuple(map(_objective, document["objectives"])),
            state=document["state"],
            stop_reason=document["stop_reason"],
            counts=_typed(document["counts"], dict),
        )

    return read(store, path, parse)


def _dump(entry: Entry) -> dict[str, Any]:
    return {
        "path": entry.path,
        "trial_id": entry.trial_id,
        "iteration": entry.iteration,
        "sequence": entry.sequence,
        "scores": entry.scores,
        "config": entry.config,
        "metrics": entry.metrics,
        "requested": entry.requested,
        "reasons": entry.reasons,
        "files": [{"name": f.name, "size": f.size, "sha256": f.sha256} for f in entry.files],
    }


def _dump_objective(objective: Objective) -> dict[str, Any]:
    return {"metric": objective.metric, "mode": objective.mode, "warmup": objective.warmup}


def _entry(document: Mapping[str, Any]) -> Entry:
    return Entry(
        path=_inside(document["path"]),
        trial_id=_typed(document["trial_id"], str),
        iteration=_typed(document["iteration"], int),
        sequence=_typed(document["sequence"], int),
        scores=_typed(document["scores"], dict),
        config=_typed(document["config"], dict),
        metrics=_typed(document["metrics"], dict),
        requested=_typed(document["requested"], bool),
        reasons=tuple(document["reasons"]),
        files=tuple(
            File(_inside(file["name"]), _typed(file["size"], int), file["sha256"])
            for file in document["files"]
        ),
    )


def _objective(document: Mapping[str, Any]) -> Objective:
    mode = arguments.mode("record", document["mode"])
    return Objective(_typed(document["metric"], str), mode, _typed(document["warmup"], int))


def _inside(path: str) -> str:
    if _OUTSIDE.search(path):
        raise ValueError(f"{path!r} leads outside the folder")
    return path


def _run_id(value: str) -> str:
    if not layout.RUN_ID.fullmatch(value):
        raise ValueError(f"{value!r} is not the id of a run")
    return value


def _typed(value: Any, *types: type) -> Any:
    if not isinstance(value, types):
        raise TypeError(f"expected {types[0].__name__}, found {type(value).__name__}")
    return value
