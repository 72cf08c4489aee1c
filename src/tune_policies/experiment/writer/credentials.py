"""Keeping a checkpoint in its experiment if one of its files has a credential from the config."""

from collections.abc import Mapping

from tune_policies.core.records.secrets import Secrets
from tune_policies.core.records.types import Entry
from tune_policies.errors import SecretError
from tune_policies.storage.store import CHUNK, Progress, Store, no_progress


def refuse_credentials(folder: Store, entry: Entry, progress: Progress = no_progress) -> None:
    """Raise `SecretError` if a file has one. If the config has none, no file is read.

    Call this before an upload, since a bucket with versions would keep even a deleted copy.
    """
    credentials = Secrets(entry.config).credentials
    sought = {text.encode(errors="replace"): key for text, key in credentials.items()}
    for file in entry.files if sought else ():
        if not file.is_folder and (key := _find(folder, file.name, sought, progress)):
            raise SecretError(
                f"The file {file.name} contains the credential that the config has under {key!r}, "
                "so the checkpoint was not published. Keep credentials out of what a trial saves, "
                "for example by reading them from the environment."
            )


def _find(folder: Store, name: str, sought: Mapping[bytes, str], progress: Progress) -> str | None:
    overlap, data = max(map(len, sought)), b""
    with folder.open(name) as file:
        while chunk := file.read(CHUNK):
            data = data[-overlap:] + chunk
            progress(len(chunk))
            if key := next((key for text, key in sought.items() if text in data), None):
                return key
    return None
